"""Send a transformers model's attention to the kernel."""
