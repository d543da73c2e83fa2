"""Weights in ggml's block formats."""
