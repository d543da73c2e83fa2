"""Activations to low-precision codes and scales."""
