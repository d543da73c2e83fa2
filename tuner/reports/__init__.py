"""What the command line prints: rows of results, and the formats that they come in."""
