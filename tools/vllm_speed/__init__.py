"""vLLM with and without the plug-in."""
