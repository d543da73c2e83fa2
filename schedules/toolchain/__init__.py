"""From a config to a kernel file, and from the file to a function."""
