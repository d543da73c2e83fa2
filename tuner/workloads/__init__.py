"""Where workloads come from: flags, models and files."""
