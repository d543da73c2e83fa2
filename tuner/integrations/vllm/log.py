"""The plug-in's log, which follows vLLM's own settings."""

import logging

log = logging.getLogger("vllm.tuner")
