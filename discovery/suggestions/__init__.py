"""Names for new categories, chosen from the user's list by an image-text model."""
