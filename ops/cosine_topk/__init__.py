"""Nearest neighbours by cosine distance."""
