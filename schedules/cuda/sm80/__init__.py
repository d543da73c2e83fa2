"""Kernels for sm_80 and later, made of `cp.async`, `ldmatrix`, `mma.sync` and `mma.sp`."""
