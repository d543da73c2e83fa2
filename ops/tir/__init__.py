"""Expressions and blocks of TensorIR that the declarations share."""
