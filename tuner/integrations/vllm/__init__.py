"""The plug-in for vLLM. Only `plugin.py` is imported unless it is switched on."""
