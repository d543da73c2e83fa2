"""Schedules of the TensorIR declarations, for any GPU with tensor cores for bf16."""
