"""Looking after a database: moving its records, and building, checking and pruning its winners."""
