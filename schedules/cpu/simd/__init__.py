"""Vector instructions and schedule steps that the CPU kernels share."""
