"""A mixture of experts' router."""
