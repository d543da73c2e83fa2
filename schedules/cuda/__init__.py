"""Schedules of the TensorIR declarations for any NVIDIA GPU from sm_80 on."""
