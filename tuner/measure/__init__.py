"""Verify and time candidates. `measurer` drives a worker process, which runs the rest."""
