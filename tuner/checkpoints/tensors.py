"""The tensors of a model's safetensors files, by name. No other kind of file is opened."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tuner.checkpoints.source import MissingFileError, Source

_WHOLE = "model.safetensors"


class Tensors:
    """`mapped` has each tensor as a view of its file, which takes no memory until it is read."""

    def __init__(self, source: Source) -> None:
        self.mapped: dict[str, Tensor] = {}
        self._files: dict[str, Path] = {}
        for path in _shards(source):
            with _opened(path) as file:
                for name in file.keys():  # noqa: SIM118
                    self.mapped[name], self._files[name] = file.get_tensor(name), path

    def read(self, name: str, device: torch.device) -> Tensor:
        """Copy a tensor through a mapping of its own, so that its pages are given back."""
        with _opened(self._files[name]) as file:
            copy: Tensor = file.get_tensor(name).to(device, copy=True)
        return copy


def _shards(source: Source) -> list[Path]:
    if not (index := source.any_json(f"{_WHOLE}.index.json")):
        try:
            return [source.file(_WHOLE)]
        except MissingFileError as error:
            raise ValueError(
                f"{error}; only safetensors are read, and nothing is unpickled"
            ) from None
    files = index.get("weight_map")
    if not isinstance(files, dict) or any(Path(str(n)).name != n for n in files.values()):
        raise ValueError(f"the weight_map of {_WHOLE}.index.json must name files beside it")
    return [*map(source.file, sorted({*files.values()}))]


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        is_pointer = (
            path.is_file() and path.stat().st_size < 200 and b"git-lfs" in path.read_bytes()
        )
        hint = "; it is a Git LFS pointer, so run `git lfs pull`" * is_pointer
        raise ValueError(f"{path} is no whole safetensors file ({error}){hint}") from None
