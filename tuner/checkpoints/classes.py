"""Find the class that transformers has for a config. A model's own code is never run."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import transformers
from transformers import PreTrainedModel

_GENERATORS = (
    transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING,
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
)


class UnbuiltError(ValueError):
    """transformers has no class for a config, or its class refuses it."""


def cause_of(error: Exception) -> str:
    """Put on one line an error that a model's class has raised."""
    kind = "it does not know" if isinstance(error, KeyError) else f"{type(error).__name__}:"
    return f"{kind} {' '.join(str(error).split())[:300]}"


@contextmanager
def refusing() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # whatever a class's own checks raise
        raise UnbuiltError(f"transformers cannot build it: {cause_of(error)}") from None


def configured(fields: Mapping[str, Any]) -> tuple[Any, Any]:
    """Find the model's class by `architectures`, or else by `model_type`, and make its config."""
    names, model_type = fields.get("architectures"), fields.get("model_type")
    names = [name for name in (names if isinstance(names, list) else [names]) if name]
    with refusing():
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
    with refusing():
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
