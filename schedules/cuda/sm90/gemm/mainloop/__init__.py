"""The main loops that the persistent and the narrow GEMM share."""
