"""Which keys a query sees. The same formulas serve ints, torch's tensors and TIR."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from tuner.ops.core.workload import OptionValue, Workload

MOST_LENGTH = 2**29  # kernels add and subtract positions in int32
NO_WINDOW = "none"


def parse_window(name: str, value: Any) -> OptionValue:
    if str(value).strip().lower() == NO_WINDOW:
        return NO_WINDOW
    try:
        keys = int(value) if isinstance(value, str) else operator.index(value)
    except (TypeError, ValueError):
        keys = 0
    if keys < 1 or isinstance(value, bool):
        raise ValueError(f"{name} must be a whole number of keys from 1 up, or None, not {value!r}")
    return keys if keys < MOST_LENGTH else NO_WINDOW


@dataclass(frozen=True)
class Mask:
    """A mask over key indices. `least` and `most` are min and max for the indices' type."""

    causal: bool
    window: int  # 0 for none
    bounded: bool  # by `kv_starts`, `kv_lens` or `key_mask`
    least: Callable[[Any, Any], Any] = min
    most: Callable[[Any, Any], Any] = max

    @classmethod
    def of(cls, workload: Workload, *extremes: Callable[[Any, Any], Any]) -> Self:
        options = workload.options
        bounded = bool(options.keys() & {"kv_starts", "kv_lens", "key_mask"})
        return cls("causal" in options, int(options.get("window", 0)), bounded, *extremes)

    def valid(self, keys: Any, start: Any = None, length: Any = None) -> tuple[Any, Any]:
        """Return a sequence's first key and the one past its last, clamped to the tensor."""
        first, end = (
            default if given is None else self.least(self.most(given, 0 * keys), keys)
            for given, default in ((start, 0 * keys), (length, keys))
        )
        return first, end

    def seen(self, query: Any, queries: Any, valid: tuple[Any, Any]) -> tuple[Any, Any]:
        """Return one query's range of keys. It may be empty, and is monotonic in `query`."""
        first, end = valid
        if self.causal:
            end = self.least(end - queries + query + 1, end)
        return self.most(first, end - self.window) if self.window else first, end

    def pairs(self, queries: int, keys: int) -> int:
        """Count the pairs of a query and a key that it sees, in a sequence with no padding."""
        widest = min(self.window or keys, keys)
        if not self.causal:
            return queries * widest
        # The last query sees `keys`, and each before it one fewer, all cut to the window.
        fewest = max(keys - queries, 0)
        rising = max(widest - fewest, 0)
        return rising * (fewest + 1 + widest) // 2 + (keys - fewest - rising) * widest
