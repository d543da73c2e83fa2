"""Compile a config to a kernel file, and load that file as a function."""
