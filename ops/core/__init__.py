"""What every operator is made of: workloads, types, options and their parsing."""
