"""Modules that hold plain or packed weights."""

from tuner.nn.embedding import Embedding
from tuner.nn.experts import Experts
from tuner.nn.linear import Linear, Weight

__all__ = ["Embedding", "Experts", "Linear", "Weight"]
