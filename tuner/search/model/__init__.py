"""The cost model, and the earlier trials that it learns from."""
