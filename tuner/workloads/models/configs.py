"""A Hugging Face config.json: where it is, and what its fields say or leave to their class."""

import re
from collections.abc import Mapping
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tuner.ops.core.parsing import MAX_SIZE
from tuner.workloads.files import json_values, read_text
from tuner.workloads.models.presets import PRESETS

INSTALL = "pip install 'tir-tuner[models]'"
_UNSET: Any = object()


def read_config(name: str) -> dict[str, Any]:
    """Read a config.json, given the file, its folder or a hub id."""
    path = Path(name).expanduser()
    if path.is_dir():
        path /= "config.json"
        if not path.exists():
            raise ValueError(f"the folder {name} has no config.json")
    elif not path.exists():
        path = _download(name)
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


class Config:
    """Reads the language model's part of a config. Nothing is ever guessed."""

    def __init__(self, name: str, whole: Mapping[str, Any]) -> None:
        self.name, self.whole = name, whole
        nested = whole.get("text_config")
        self.text: Mapping[str, Any] = nested if isinstance(nested, dict) else whole
        self.implied: Mapping[str, Any] = {}  # defaults of its class that are known here

    @cached_property
    def model_type(self) -> str:
        if isinstance(found := self.text.get("model_type"), str):
            return found
        if not isinstance(self.whole.get("model_type"), str):
            raise ValueError(f'{self.name} has no model_type, such as "llama", to give its layers')
        return str(self.resolved("the model_type of its text_config").model_type)

    def either(self, *names: str) -> Any:
        """Return the first of these fields that is set, inside or beside a nested `text_config`."""
        values = (part.get(name) for part in (self.text, self.whole) for name in names)
        return next((value for value in values if value is not None), None)

    def get(self, *names: str) -> Any:
        """Return a field under any of its names, or transformers' default if it is left out."""
        for source in (self.text, self.implied):
            for name in names:
                if name in source:
                    return source[name]
        resolved = self.resolved(names[0])
        values = (getattr(resolved, name, _UNSET) for name in names)
        if (value := next((value for value in values if value is not _UNSET), _UNSET)) is _UNSET:
            raise ValueError(f"{self.name} leaves out {names[0]}, and its class has no default")
        return value

    def size(self, *names: str, otherwise: int | None = None, least: int = 1) -> int:
        """Return a field that must be a whole number. A null stands for `otherwise`."""
        value = otherwise if (value := self.get(*names)) is None else value
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not int or not least <= value <= MAX_SIZE:
            raise ValueError(f"{self.name}: {names[0]} must be a whole number, not {value!r}")
        return value

    def flag(self, name: str) -> bool:
        if (value := self.get(name)) not in (True, False, None):
            raise ValueError(f"{self.name}: {name} must be true or false, not {value!r}")
        return bool(value)

    def resolved(self, wanted: str) -> Any:
        """Load the config into transformers' own class, which fills in the defaults."""
        if not find_spec("transformers"):
            raise ValueError(f"{self.name} leaves {wanted} to transformers; add it, or {INSTALL}")
        try:
            return self._as_class
        except Exception as error:  # whatever a class's own checks raise
            reason = " ".join(str(error).split()).partition("Should contain")[0][:300]
            raise ValueError(f"{self.name}: transformers cannot give {wanted}: {reason}") from None

    @cached_property
    def _as_class(self) -> Any:
        from transformers import AutoConfig

        fields = self.text if isinstance(self.text.get("model_type"), str) else self.whole
        kept = {name: value for name, value in fields.items() if name != "quantization_config"}
        return AutoConfig.for_model(**kept).get_text_config()
