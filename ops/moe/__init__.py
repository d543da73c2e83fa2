"""A mixture of experts, and the grouped product that it is made of."""
