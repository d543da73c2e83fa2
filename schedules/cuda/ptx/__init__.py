"""PTX instructions, each behind a small function."""
