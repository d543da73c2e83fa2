"""Schedules of the TensorIR declarations for CPUs."""
