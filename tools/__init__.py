"""Benchmarks and developer scripts."""
