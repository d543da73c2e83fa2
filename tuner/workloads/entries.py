"""What every source is asked, and what it gives: workloads that have yet to be validated."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from tuner.ops import Operator, Workload
from tuner.ops.core.dtypes import FLOATS, find_dtype
from tuner.ops.core.parsing import ShapeLike, split_list
from tuner.ops.weights.sparse.patterns import DENSE

# By target. A kernel serves from half its rows to twice as many, so a CPU's leave no gap either.
STANDARD_M = {"cuda": tuple(2**power for power in range(6, 15)), "cpu": (64, 256)}
DECODING_M = (1, 4, 16)
WAYS = ("patch", "compile")
ON_REQUEST = ("vllm",)  # the ways that are listed only if they are named


def parse_ways(given: Sequence[str] | None) -> list[str]:
    ways = [way.lower() for way in split_list(given or (), "--via")]
    for way in sorted({*ways} - {*WAYS, *ON_REQUEST}):
        raise ValueError(f"--via takes {', '.join(WAYS + ON_REQUEST)}, not {way!r}")
    return ways


def needs_conversion(dtypes: Iterable[str], sparsities: Collection[str]) -> bool:
    """Whether `patch` must quantise or sparsify a model's weights to give it these."""
    return bool(sparsities or {*map(find_dtype, dtypes)} - {*FLOATS})


@dataclass(frozen=True)
class Request:
    """Holds the flags that multiply or narrow a source. An empty one was not given."""

    target: str
    ops: Sequence[Operator] = ()
    rows: Sequence[int] = ()  # --m
    dtypes: Sequence[str] = ()
    sparsities: Sequence[str] = ()
    options: Mapping[str, str] = field(default_factory=dict)
    layers: Sequence[str] = ()
    tp: int = 1
    via: Sequence[str] = ()  # of the `WAYS` to speed a model up; none is each that it can take
    notes: list[str] = field(default_factory=list)  # for the user, from the sources
    refusals: list[str] = field(default_factory=list)  # parts of a source that cannot be tuned

    @property
    def converts(self) -> bool:
        """Whether the flags, and not a checkpoint, say what a model's weights become."""
        return bool(self.dtypes or self.sparsities)

    def wants(self, op: Operator) -> bool:
        return not self.ops or op in self.ops


@dataclass(frozen=True)
class Entry:
    op: Operator
    shape: ShapeLike
    dtype: object
    options: Mapping[str, object] = field(default_factory=dict)
    sparsity: object = DENSE
    origin: str = ""  # what an error starts with
    layer: str = ""  # of a model, that makes this call
    calls: int = 1  # in one step of that model

    def workload(self, target: str) -> Workload:
        try:
            return self.op.workload(self.shape, self.dtype, self.options, self.sparsity, target)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{self.origin}: {error}".removeprefix(": ")) from None
