"""From a graph to loops over tiles of registers, for a CPU or a GPU."""
