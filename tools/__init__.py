"""Scripts that fit the weights which ship with the package."""
