"""Processes that compile and run candidates, so that a crash or a hang stays in one."""
