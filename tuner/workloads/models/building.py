"""Build the model of a config with transformers' own classes, on fake tensors."""

import logging
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from transformers import PreTrainedModel

from tuner.checkpoints.classes import configured, refusing
from tuner.checkpoints.configs import for_building
from tuner.ops.core.dtypes import DTYPES
from tuner.workloads.models.fakes import make_fake
from tuner.workloads.models.sharding import HEADS, follow_plan, sharded


@contextmanager
def offline() -> Iterator[None]:
    """Keep transformers from fetching files or kernels, and it and torch from logging."""
    before = logging.root.manager.disable
    logging.disable()
    try:
        with (
            mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True),
            mock.patch.dict(os.environ, USE_HUB_KERNELS="NO"),
            warnings.catch_warnings(action="ignore"),
        ):
            yield
    finally:
        logging.disable(before)


def fake_model(fields: Mapping[str, Any], dtype: str, tp: int = 1) -> PreTrainedModel:
    """Build the model that a config.json describes, as one of `tp` ranks holds it."""
    with refusing():
        fields = for_building(fields)
    model = _on_meta(*configured(fields), dtype)
    if tp > 1:
        whole, text = model, fields.get("text_config") or fields
        own = text | sharded(text | _sizes(whole.config.get_text_config()), tp)
        kind, config = configured(own if text is fields else {**fields, "text_config": own})
        # A flat config hands its language model only the fields that this declares.
        vars(config.get_text_config()).setdefault("head_dim", own["head_dim"])
        model = _on_meta(kind, config, dtype)
        follow_plan(whole, model, tp)
    make_fake(model)
    return model


def _sizes(config: Any) -> dict[str, Any]:
    """Return a config's fields, if its class says how its layers are shared between ranks."""
    if not config.base_model_tp_plan or not hasattr(config, HEADS):
        raise ValueError(f"--tp needs a tensor-parallel plan, and {config.model_type} has none")
    with refusing():
        named = {name: getattr(config, name) for name in (HEADS, "hidden_size")}
    return {**config.to_dict(), **named}


def _on_meta(kind: Any, config: Any, dtype: str) -> PreTrainedModel:
    with refusing(), torch.device("meta"):
        # The one way to run experts that has no loop over them, and that takes every type.
        model = kind._from_config(
            config, dtype=DTYPES[dtype].torch, experts_implementation="batched_mm"
        )
    return model.eval()
