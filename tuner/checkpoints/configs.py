"""A Hugging Face config.json, and the fields that a model is built from."""

import re
from collections.abc import Mapping
from typing import Any

from tuner.checkpoints.source import MissingFileError, Source
from tuner.ops import get_operator
from tuner.ops.core.dtypes import FLOATS, find_dtype

_MOST_LAYERS = 10_000
_DEPTH = re.compile(r"(.*_)?(layers?|depth)")
_QUANTIZATION = ("quantization_config", "compression_config")
# Fields that name code to fetch, or a way to run that is the user's to choose.
_NOT_BUILT = re.compile(r"auto_map|_?(attn|experts)_implementation.*|output_attentions|return_dict")


def read_config(source: Source) -> dict[str, Any]:
    """Read a config.json, with any quantisation that is stated only in a file beside it."""
    try:
        config = source.json(source.config)
    except MissingFileError as error:
        if source.folder and (gguf := min(source.folder.glob("*.gguf"), default=None)):
            raise ValueError(f"{error}; for a GGUF file, give its path, such as {gguf}") from None
        raise
    if not quantization_of(config) and (beside := source.any_json("hf_quant_config.json")):
        config["quantization_config"] = beside.get("quantization", beside)  # ModelOpt's
    return config


def either(fields: Mapping[str, Any], *names: str) -> Any:
    """Return the first of these fields that is set, inside or beside a nested `text_config`."""
    parts = (part for part in (fields.get("text_config"), fields) if isinstance(part, dict))
    values = (part.get(name) for part in parts for name in names)
    return next((value for value in values if value is not None), None)


def own_dtype(fields: Mapping[str, Any], target: str) -> str:
    """A config's type of floats, or else the target's usual one."""
    own = find_dtype(either(fields, "dtype", "torch_dtype"))
    return own if own in FLOATS else get_operator("gemm").defaults[target].dtype


def quantization_of(fields: Mapping[str, Any]) -> Any:
    return either(fields, *_QUANTIZATION)


def for_building(value: Any, name: str = "") -> Any:
    """Return a config's fields as transformers' classes take them, for a model of plain floats."""
    if isinstance(value, list):
        return [for_building(each) for each in value]
    if isinstance(value, dict):
        if value.keys() == {"__float__"}:  # how transformers saves an infinity or a NaN
            return float(value["__float__"])
        return {
            key: for_building(each, key)
            for key, each in value.items()
            if key not in _QUANTIZATION and not _NOT_BUILT.fullmatch(key)
        }
    if type(value) is int and value > _MOST_LAYERS and _DEPTH.fullmatch(name):
        raise ValueError(f"{name} is {value:,}; the most is {_MOST_LAYERS:,}")
    return value
