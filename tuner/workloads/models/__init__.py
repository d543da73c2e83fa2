"""The workloads of a model's config or file."""
