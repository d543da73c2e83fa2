"""Where a model's files are: in a folder, or on the Hugging Face hub."""

import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from tuner.files import json_values, read_text

INSTALL = "pip install 'tir-tuner[models]'"


class MissingFileError(ValueError):
    """A model lacks one of its files."""


@dataclass(frozen=True)
class Source:
    name: str  # as the user gave it
    folder: Path | None = None  # or else the name is a hub id
    config: str = "config.json"
    revision: str | None = None

    @classmethod
    def of(cls, name: str, revision: str | None = None, others: str = "") -> Self:
        """Take a folder, the config in one, or a hub id. `others` says what else it is not."""
        path = Path(name).expanduser()
        if name and path.exists():
            return cls(name, path) if path.is_dir() else cls(name, path.parent, path.name)
        unknown = f"the model {name!r} is no file or folder{others}"
        if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) or name.lower().endswith(".json"):
            raise ValueError(f"{unknown}; a hub id is OWNER/NAME")
        if not find_spec("huggingface_hub"):
            raise ValueError(f"{unknown}; for a hub id, {INSTALL}")
        return cls(name, revision=revision)

    def file(self, name: str) -> Path:
        """Only this file is fetched."""
        if self.folder:
            if not (self.folder / name).exists():
                raise MissingFileError(f"the folder {self.folder} has no {name}")
            return self.folder / name
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.name, name, revision=self.revision))
        except Exception as error:  # its errors share no base, and change with its HTTP library
            reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
            kind = MissingFileError if isinstance(error, errors.EntryNotFoundError) else ValueError
            raise kind(
                f"the model {self.name!r} is no file or folder; of its {name}, the hub says:"
                f" {reason}"
            ) from None

    def json(self, name: str) -> dict[str, Any]:
        path = self.file(name)
        fields, *others = json_values(path, read_text(path))
        if others or not isinstance(fields, dict):
            raise ValueError(f"{path} must hold one JSON object, as a {name} does")
        return fields

    def any_json(self, name: str) -> dict[str, Any] | None:
        """A file that a model need not have."""
        try:
            return self.json(name)
        except MissingFileError:
            return None


def is_gguf(name: str) -> bool:
    """Recognise a GGUF file by its name or, as in a store of blobs, by its first bytes."""
    try:
        with Path(name).expanduser().open("rb") as file:
            if file.read(4) == b"GGUF":
                return True
    except (OSError, ValueError):
        pass
    return name.lower().endswith(".gguf")
