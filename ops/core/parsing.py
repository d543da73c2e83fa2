"""Sizes and options as people type them."""

import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tuner.ops.core.dtypes import find_dtype

MAX_SIZE = 2**40
_TRUTH = {"true": True, "yes": True, "on": True, "1": True}
_TRUTH |= {"false": False, "no": False, "off": False, "0": False}

ShapeLike = str | Sequence[int] | Mapping[str, int]


def split_list(texts: Sequence[str], what: str) -> list[str]:
    """The words of a flag that may repeat, each time with a comma-separated list."""
    words = re.findall(r"[^,;\s]+", ",".join(texts))
    if texts and not words:
        raise ValueError(f"{what} is empty")
    return words


def parse_pairs(texts: Iterable[str], what: str) -> dict[str, str]:
    """Read `name=value` words, separated by commas, semicolons or spaces outside brackets."""
    pairs: dict[str, str] = {}
    for text in texts:
        for word in filter(None, _words(re.sub(r"\s*=\s*", "=", text))):
            name, _, value = word.partition("=")
            name = name.lower().replace("-", "_")
            if not name or not value:
                raise ValueError(f"{what} {word!r} must be name=value")
            if pairs.setdefault(name, value) != value:
                raise ValueError(f"{what} {name!r} is given twice: {pairs[name]} and {value}")
    return pairs


def _words(text: str) -> list[str]:
    words, depth = [""], 0
    for character in text:
        depth += (character == "(") - (character == ")")
        if depth <= 0 and (character in ",;" or character.isspace()):
            words.append("")
        else:
            words[-1] += character
    return words


def parse_shape(shape: ShapeLike, names: Sequence[str]) -> dict[str, int]:
    """Read `64x128x256`, `m=64,n=128,k=256`, a sequence or a mapping, into `names`' order."""
    given: dict[str, Any]
    if isinstance(shape, Mapping):
        given = {str(name).lower(): size for name, size in shape.items()}
    elif isinstance(shape, str) and "=" in shape:
        given = parse_pairs([shape], "size")
    elif isinstance(shape, Sequence):
        sizes = _split_sizes(shape) if isinstance(shape, str) else shape
        given = dict(zip(names, sizes, strict=True)) if len(sizes) == len(names) else {}
    else:
        raise TypeError(f"shape must be a tuple, a dict or a string, not {type(shape).__name__}")
    if given.keys() != set(names):
        plain, named = "x".join(map(str.upper, names)), ",".join(f"{name}=..." for name in names)
        raise ValueError(f"shape {shape!r} must give {len(names)} sizes, as {plain} or {named}")
    return {name: parse_size(name, given[name], shape) for name in names}


def parse_bool(name: str, value: object) -> bool:
    """Read true/false, yes/no, on/off or 1/0."""
    truth = _TRUTH.get(str(value).strip().lower()) if isinstance(value, str | int) else None
    if truth is None:
        raise ValueError(f"option {name} must be true or false, not {value!r}")
    return truth


def choice_parser(
    choices: Sequence[str], aliases: Mapping[str, str] | None = None
) -> Callable[[str, object], str]:
    """Make a parser that accepts one of some words. Python's None reads as `none`."""

    def parse(name: str, value: object) -> str:
        word = str(value).strip().lower().replace("-", "_")
        word = (aliases or {}).get(word, word)
        if word not in choices:
            raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
        return word

    return parse


def number_parser(default: float | None = None) -> Callable[[str, object], float]:
    """Make a parser of the numbers from 0 up that fp32 holds. Python's None is any default."""

    def parse(name: str, value: Any) -> float:
        try:
            number = default if value is None and default is not None else float(value)
        except (TypeError, ValueError):
            number = math.nan
        if not 0 <= number < 2.0**127:
            raise ValueError(f"{name} must be a number from 0 up, not {value!r}")
        return number

    return parse


def dtype_parser(choices: Sequence[str]) -> Callable[[str, object], str]:
    """Make a parser that accepts one of some types, in any spelling."""
    return lambda name, value: choice_parser(choices)(name, find_dtype(value) or value)


def _split_sizes(text: str) -> list[str]:
    text = text.strip().strip("()[]").strip().lower()
    times = "[x*\N{MULTIPLICATION SIGN}]"
    # Commas separate only when nothing else does: 4,096x64 must not read as 4x96x64.
    return re.split(times if re.search(times, text) else r"\s*,\s*|\s+", text)


def parse_size(name: str, size: Any, shape: ShapeLike) -> int:
    try:
        value = int(size) if isinstance(size, str) else operator.index(size)
    except (TypeError, ValueError):
        value = 0
    if isinstance(size, bool) or not 1 <= value <= MAX_SIZE:
        raise ValueError(
            f"shape {shape!r}: {name} must be a whole number from 1 to 2^40, not {size!r}"
        )
    return value
