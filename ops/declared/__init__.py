"""Operators that follow from a TensorIR declaration alone."""
