"""Templates for any declared operator. They go by its structure, and never by its name."""
