"""TIDA (Wang et al., 2023). TRSSL (Rizve et al., 2022) is its one-level setting."""
