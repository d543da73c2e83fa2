"""What we run inside an engine, and how it is chosen. Nothing here imports the engine."""
