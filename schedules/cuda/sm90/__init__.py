"""TIRx kernels for sm_90a, and the parts that they share."""
