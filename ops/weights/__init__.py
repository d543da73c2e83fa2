"""Weights that are packed once, and their saved forms."""
