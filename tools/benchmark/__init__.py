"""Tune a suite of workloads, time them beside the vendors', and write the table and the plot."""
