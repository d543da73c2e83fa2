"""A miss may run a config that is borrowed from the records of its architecture."""
