"""Weights of 4 or 8 bits with a scale for each group along K, which multiply an x of 16 bits."""
