"""The plug-in for vLLM. Unless it is switched on, `plugin.py` imports nothing of vLLM's."""
