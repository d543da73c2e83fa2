"""The operators that a fused region of a model becomes. A workload holds its formula as text."""
