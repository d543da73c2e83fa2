"""Activations and vector arithmetic."""
