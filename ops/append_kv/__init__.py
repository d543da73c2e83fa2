"""Writing keys and values to a paged cache."""
