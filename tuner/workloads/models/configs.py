"""A Hugging Face config.json: where it is, and the fields that a model is built from."""

import re
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tuner.workloads.files import json_values, read_text
from tuner.workloads.models.presets import PRESETS

INSTALL = "pip install 'tir-tuner[models]'"
_MOST_LAYERS = 10_000
_DEPTH = re.compile(r"(.*_)?(layers?|depth)")
_QUANTIZATION = ("quantization_config", "compression_config")
# Fields that name code to fetch, or a way to run that is the user's to choose.
_NOT_BUILT = re.compile(r"auto_map|_?(attn|experts)_implementation.*|output_attentions|return_dict")


def read_config(name: str) -> dict[str, Any]:
    """Read a config.json, given the file, its folder or a hub id."""
    path = Path(name).expanduser()
    if path.is_dir():
        path /= "config.json"
        if not path.exists():
            raise ValueError(f"the folder {name} has no config.json")
    elif not path.exists():
        path = _download(name)
    config = _object_in(path)
    if (beside := path.with_name("hf_quant_config.json")).exists():  # where ModelOpt writes it
        config.setdefault("quantization_config", _object_in(beside).get("quantization"))
    return config


def _object_in(path: Path) -> dict[str, Any]:
    config, *others = json_values(path, read_text(path))
    if others or not isinstance(config, dict):
        raise ValueError(f"{path} must hold one JSON object, as a config.json does")
    return config


def _download(name: str) -> Path:
    """Only config.json is fetched, and no code of the model's is run."""
    known = f"no file or folder, and none of {', '.join(PRESETS)}"
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) or name.lower().endswith(".json"):
        raise ValueError(f"the model {name!r} is {known}; a hub id is OWNER/NAME")
    if not find_spec("huggingface_hub"):
        raise ValueError(f"the model {name!r} is {known}; for a hub id, {INSTALL}")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:  # its errors share no base, and change with its HTTP library
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise ValueError(f"the model {name!r} is {known}; the hub says: {reason}") from None


def either(fields: Mapping[str, Any], *names: str) -> Any:
    """Return the first of these fields that is set, inside or beside a nested `text_config`."""
    parts = (part for part in (fields.get("text_config"), fields) if isinstance(part, dict))
    values = (part.get(name) for part in parts for name in names)
    return next((value for value in values if value is not None), None)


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
