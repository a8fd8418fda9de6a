"""The command line, its Python twins, and the processes that they start."""
