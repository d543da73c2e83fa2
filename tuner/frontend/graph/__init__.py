"""The backend of `torch.compile`: it turns regions of a traced graph into calls of operators."""
