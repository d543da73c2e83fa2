"""The tensors of a GGUF file, read through the `gguf` package."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gguf
import numpy

from tuner.ops.core.dtypes import DTYPES, find_dtype
from tuner.ops.weights.ggml.formats import FORMATS

if TYPE_CHECKING:
    import torch

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)
_PLAIN = {"f64": "float64", "i16": "int16", "i64": "int64"}  # beside those of `DTYPES`


@dataclass(frozen=True)
class Entry:
    """A tensor as the file has it."""

    name: str
    kind: str  # one of `FORMATS` or of `DTYPES`, or else ggml's name in lower case
    shape: tuple[int, ...]  # in torch's order
    raw: Any = field(repr=False)  # mapped from the file

    def flaw(self) -> str | None:
        """Why it cannot be loaded, or None."""
        if self.kind in (*FORMATS, *DTYPES, *_PLAIN):
            return None
        return (
            f"tensor {self.name} has the format {self.kind.upper()}, which is not supported;"
            f" these are: {', '.join(map(str.upper, FORMATS))}, and plain numbers"
        )


class _Reader(gguf.GGUFReader):  # type: ignore[misc]
    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        """The package would read nothing past the end, and then fail obscurely or never stop."""
        if (end := int(offset) + numpy.dtype(dtype).itemsize * int(count)) > len(self.data):
            raise EOFError(f"it has {len(self.data):,} bytes, and needs at least {end:,}")
        return super()._get(offset, dtype, count, override_order)


def entries(path: str | os.PathLike[str]) -> dict[str, Entry]:
    """Index a file's tensors by name. One part of a split model stands for all of them."""
    return read(path)[1]


def part_names(name: str) -> list[str]:
    """Each file of the model that this one belongs to."""
    if not (split := _PART.fullmatch(name)):
        return [name]
    stem, count, suffix = split.groups()
    return [f"{stem}-{at + 1:05}-of-{count}{suffix}" for at in range(int(count))] or [name]


def read(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, Entry]]:
    """A model's fields, whose `contents()` are their values, and its tensors."""
    path = Path(path).expanduser()
    names = part_names(path.name)
    readers = [_reader(path if names == [path.name] else path.with_name(name)) for name in names]
    return readers[0].fields, {entry.name: entry for own in readers for entry in _entries(own)}


def _reader(path: Path) -> _Reader:
    if not path.is_file():
        problem = "is a folder, and not a GGUF file" if path.is_dir() else "does not exist"
        raise ValueError(f"{path} {problem}")
    with path.open("rb") as file:
        start = file.read(64)
    if not start.startswith(b"GGUF"):
        pointer = "; it is a Git LFS pointer, so run `git lfs pull`" * (b"git-lfs" in start)
        raise ValueError(f"{path} is {'not a GGUF file' if start else 'empty'}{pointer}")
    try:
        reader = _Reader(path)
    except EOFError as error:
        raise ValueError(f"{path} is truncated: {error}") from None
    except (ValueError, KeyError, IndexError, OverflowError) as error:
        problem = f"is damaged, or newer than the gguf package: {error}"
        raise ValueError(f"{path} {problem}") from None
    if reader.byte_order == "S":
        raise ValueError(f"{path} is big-endian; convert it with gguf-convert-endian")
    return reader


def _entries(reader: _Reader) -> Iterator[Entry]:
    for tensor in reader.tensors:
        kind, shape = tensor.tensor_type.name.lower(), tuple(map(int, tensor.shape[::-1]))
        yield Entry(tensor.name, find_dtype(kind) or kind, shape, tensor.data)


class Weights(Mapping[str, Any]):
    """A file's tensors. Each is read when it is first asked for, and then kept."""

    def __init__(self, found: dict[str, Entry], device: str | torch.device) -> None:
        self._entries, self._device = found, device
        self._loaded: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self._loaded:
            self._loaded[name] = load(self._entries[name], self._device)
        return self._loaded[name]

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


def load(entry: Entry, device: str | torch.device) -> Any:
    import torch

    from tuner.ops.weights.ggml.weight import QuantWeight

    def quantised(raw: Any, shape: tuple[int, ...]) -> Any:
        if len(shape) > 2:
            return tuple(quantised(expert, shape[1:]) for expert in raw)
        return QuantWeight.from_bytes(raw, entry.kind, (1, *shape)[-2:]).to(device)

    if flaw := entry.flaw():
        raise ValueError(flaw)
    if entry.kind in FORMATS:
        return quantised(entry.raw, entry.shape)
    dtype = getattr(torch, _PLAIN.get(entry.kind) or DTYPES[entry.kind].long_name)
    return torch.from_numpy(numpy.array(entry.raw)).view(dtype).to(device)


def load_gguf(path: str | os.PathLike[str], device: str | torch.device = "cpu") -> Weights:
    """A mapping from names to `QuantWeight`s, to tuples of them for experts, and to tensors."""
    return Weights(entries(path), device)
