"""The entry point in `vllm.general_plugins`. vLLM calls it in each of its processes."""

import os

from tuner.integrations.vllm.log import log
from tuner.ops.core.parsing import parse_bool

KNOWN_VERSIONS = ("0.26",)  # on which the plug-in has been run


def register() -> None:
    if not parse_bool("TUNER_VLLM", os.environ.get("TUNER_VLLM", "").strip() or "0"):
        return
    from vllm import __version__

    if ".".join(__version__.split(".")[:2]) not in KNOWN_VERSIONS:
        known = ", ".join(KNOWN_VERSIONS)
        log.warning("tir-tuner takes nothing: it knows vLLM %s, and this is %s", known, __version__)
        return
    from tuner.integrations.vllm import loader, sparse

    loader.register()
    sparse.register()
