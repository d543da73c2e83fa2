"""The public functions. Importing any of them registers the torch ops that they are traced as."""

from tuner.api import torch_ops as torch_ops
