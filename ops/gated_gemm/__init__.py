"""The gated product of an MLP."""
