"""Find the fastest config of each workload. `sweep.search` is the entry point."""
