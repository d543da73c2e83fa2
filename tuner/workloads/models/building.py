"""Build the model of a config with transformers' own classes, on fake tensors."""

import logging
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import transformers
from transformers import PreTrainedModel

from tuner.ops.core.dtypes import DTYPES
from tuner.workloads.models.configs import for_building
from tuner.workloads.models.fakes import make_fake
from tuner.workloads.models.sharding import HEADS, follow_plan, sharded

_GENERATORS = (
    transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING,
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
)


class UnbuiltError(ValueError):
    """transformers has no class for a config, or its class refuses it."""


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


def cause_of(error: Exception) -> str:
    """Put on one line an error that a model's class has raised."""
    kind = "it does not know" if isinstance(error, KeyError) else f"{type(error).__name__}:"
    return f"{kind} {' '.join(str(error).split())[:300]}"


def fake_model(fields: Mapping[str, Any], dtype: str, tp: int = 1) -> PreTrainedModel:
    """Build the model that a config.json describes, as one of `tp` ranks holds it."""
    with _refusing():
        fields = for_building(fields)
    model = _on_meta(*_configured(fields), dtype)
    if tp > 1:
        whole, text = model, fields.get("text_config") or fields
        own = text | sharded(text | _sizes(whole.config.get_text_config()), tp)
        kind, config = _configured(own if text is fields else {**fields, "text_config": own})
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
    with _refusing():
        named = {name: getattr(config, name) for name in (HEADS, "hidden_size")}
    return {**config.to_dict(), **named}


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # whatever a class's own checks raise
        raise UnbuiltError(f"transformers cannot build it: {cause_of(error)}") from None


def _configured(fields: Mapping[str, Any]) -> tuple[Any, Any]:
    """Find the model's class by `architectures`, or else by `model_type`, and make its config."""
    names, model_type = fields.get("architectures"), fields.get("model_type")
    names = [name for name in (names if isinstance(names, list) else [names]) if name]
    with _refusing():
        found = (getattr(transformers, str(name), None) for name in names)
        kinds: list[Any] = [
            k for k in found if isinstance(k, type) and issubclass(k, PreTrainedModel)
        ]
    known = isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING
    if not (known or kinds):
        if model_type is None:
            raise UnbuiltError('it has no model_type, such as "llama", to give its layers')
        raise UnbuiltError(
            f"transformers {transformers.__version__} has no model_type {model_type!r}"
            f"{''.join(f' and no class {name!r}' for name in names[:1])}; a later release may."
            " A model's own code is never run"
        )
    with _refusing():
        config_kind = transformers.CONFIG_MAPPING[model_type] if known else kinds[0].config_class
        config = config_kind(**{name: v for name, v in fields.items() if name != "model_type"})
        fitting = [kind for kind in kinds if kind.config_class is config_kind]
        return next(iter(fitting), None) or _usual_class(config), config


def _usual_class(config: Any) -> Any:
    """An encoder gets no head, and a model that can generate gets the one for that."""
    kind = type(config)
    is_encoder = kind in transformers.MODEL_FOR_MASKED_LM_MAPPING and not any(
        getattr(config, name, False) for name in ("is_decoder", "is_encoder_decoder")
    )
    for mapping in (*_GENERATORS * (not is_encoder), transformers.MODEL_MAPPING):
        if kind in mapping:
            return mapping[kind][0] if isinstance(mapping[kind], tuple) else mapping[kind]
    # The parts of a larger model are in no mapping.
    if found := getattr(transformers, f"{kind.__name__.removesuffix('Config')}Model", None):
        return found
    raise LookupError(f"{config.model_type} has no usual class; name one in architectures")


def _on_meta(kind: Any, config: Any, dtype: str) -> PreTrainedModel:
    with _refusing(), torch.device("meta"):
        # The one way to run experts that has no loop over them, and that takes every type.
        model = kind._from_config(
            config, dtype=DTYPES[dtype].torch, experts_implementation="batched_mm"
        )
    return model.eval()
