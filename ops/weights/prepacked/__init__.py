"""Dense weights in a CPU's panels."""
