"""A user's photos over time: rounds, the clustering of their features, and corrections."""
