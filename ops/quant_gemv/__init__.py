"""The product with, and the values of, a weight in one of ggml's formats."""
