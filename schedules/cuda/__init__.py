"""Templates for NVIDIA GPUs: `ptx` instructions make `collective`s, and both make kernels."""
