"""Check an export that comes from outside the package.

Importing pydantic is slow, so this module is imported only once there is such a file to read.
"""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import IO, Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, Field, ValidationError, model_validator

from tuner.search_db import exports
from tuner.search_db.records import Batch, Json, Status, timestamp
from tuner.search_db.text import as_text

_MOST_BYTES, _MOST_LINE = 1 << 30, 1 << 20

Count = Annotated[int, Field(ge=0, lt=2**63)]
Size = Annotated[int, Field(gt=0, lt=2**63)]
Number = Annotated[float, Field(ge=0, lt=2**63)]
Latency = Annotated[float, Field(ge=1e-3, lt=2**63)]
Values = dict[str, str | bool | Count | Number]


def _known_format(number: int) -> int:
    if number > exports.FORMAT:
        raise ValueError(f"it is {number}, newer than {exports.FORMAT}; upgrade tir-tuner")
    return number


def _in_utc(text: str) -> str:
    moment = datetime.fromisoformat(text)
    if moment.tzinfo is None or not datetime.min.year < moment.year < datetime.max.year:
        raise ValueError("it must be a time with its zone")
    return timestamp(moment.astimezone(UTC))


class _Model(BaseModel, strict=True, allow_inf_nan=False, str_max_length=_MOST_LINE):
    """Values are never converted, and unknown fields are dropped."""


class _Device(_Model):
    target: Literal["cpu", "cuda"]
    name: str
    arch: str
    units: Size

    @model_validator(mode="after")
    def _check_arch(self) -> Self:
        if self.target == "cuda" and not re.fullmatch(r"sm_\d{2,3}", self.arch):
            raise ValueError("a GPU must have an arch such as sm_90")
        return self


class _Workload(_Model):
    op: str
    dtype: str
    sparsity: str
    options: Values
    shape: dict[str, Size]


class _Record(_Model):
    """These are the fields of every line. The first error is the one shown, so `format` leads."""

    format: Annotated[int, AfterValidator(_known_format)]
    record: Literal["trial", "confirmation"]
    device: _Device
    workload: _Workload
    uid: str
    created_at: Annotated[str, AfterValidator(_in_utc)]
    versions: Values


class _Trial(_Record, use_enum_values=True):
    backend: str
    template: str
    config: dict[str, Any]
    status: Status = Field(strict=False)
    latency_us: Latency | None = None
    error: str | None = None
    scratch_bytes: Count | None = None
    source: str
    convention: Count

    @model_validator(mode="after")
    def _check_latency(self) -> Self:
        if (self.status == Status.OK) != (self.latency_us is not None):
            raise ValueError("a trial has a latency_us if, and only if, its status is ok")
        return self


class _Standing(_Model):
    trial: str
    latency_us: Latency
    noise: Number


class _Confirmation(_Record):
    settled: bool
    standings: list[_Standing] = Field(min_length=1)
    supersedes: list[str] | None = None


def read(numbered: Iterable[tuple[str, str]]) -> list[Batch]:
    """Validate and decode lines. A `ValueError` names the file, the line and the field."""
    return exports.decode((place, _validated(place, line)) for place, line in numbered)


def numbered_lines(name: str, file: IO[bytes]) -> Iterator[tuple[str, str]]:
    """Yield the place and the text of each line that is not blank. The file may be gzipped."""
    raw: Any = io.BufferedReader(file)
    try:
        source = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        data = source.read(_MOST_BYTES + 1)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{name} is damaged ({error})") from None
    too_large, is_empty = f"{name} is over 1 GiB, or has a line of 1 MiB; split it", True
    if len(data) > _MOST_BYTES:
        raise ValueError(too_large)
    for number, line in enumerate(re.split(r"\r\n?|\n", as_text(name, data)), 1):
        if len(line) >= _MOST_LINE:
            raise ValueError(too_large)
        if line := line.lstrip("\ufeff").strip():  # joined files have a mark in the middle
            is_empty = False
            yield f"{name}, line {number}", line
    if is_empty:
        raise ValueError(f"{name} is empty")


def _validated(place: str, line: str) -> Json:
    try:
        record = json.loads(line)
        is_trial = isinstance(record, dict) and record.get("record") == "trial"
        return (_Trial if is_trial else _Confirmation).model_validate(record).model_dump()
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"])) or "the record"
        problem = f"{field}: {first['msg'].removeprefix('Value error, ')}"
    except (ValueError, RecursionError) as error:
        problem = f"this is not a whole JSON line of `tuner db export` ({error})"
    raise ValueError(f"{place}: {problem}")
