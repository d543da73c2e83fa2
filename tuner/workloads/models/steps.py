"""The steps of a model that are tuned, and the few that are run to learn what all of them call."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tuner.workloads.entries import DECODING_M

# The keys that decoding is tuned at. Each serves from half as many to twice.
DECODING_KEYS = {
    "cuda": tuple(4**power for power in range(8)),
    "cpu": tuple(4**power for power in range(6)),
}


class Step(NamedTuple):
    """Describes one forward pass."""

    tokens: int  # new ones, in all of its sequences together
    batch: int
    keys: int  # of each sequence, with its new tokens
    decodes: bool = False
    padded: bool = False

    @classmethod
    def prefill(cls, tokens: int, batch: int = 1, padded: bool = False) -> "Step":
        return cls(tokens, batch, tokens // batch, False, padded)

    @classmethod
    def decode(cls, batch: int, keys: int, padded: bool = False) -> "Step":
        return cls(batch, batch, keys, True, padded)

    @property
    def queries(self) -> int:
        return self.tokens // self.batch

    @property
    def probe(self) -> "Step":
        """The step of this kind that is run."""
        return next(p for p in PROBES if (p.decodes, p.padded) == (self.decodes, self.padded))

    def __str__(self) -> str:
        if self.decodes:
            return f"decoding at batch {self.batch} with {self.keys:,} keys"
        return f"a prefill of {self.tokens:,} token{'s' * (self.tokens > 1)}"


# Few of a model's own sizes have these factors, so a call's size shows which of them it grows with.
_BATCH, _LENGTH = 13, 22
PROBES = tuple(
    step
    for padded in (False, True)
    for step in (
        Step.prefill(_BATCH * _LENGTH, _BATCH, padded),
        Step.decode(_BATCH, _LENGTH + 1, padded),
    )
)


def tuned_steps(rows: Sequence[int], target: str) -> Iterator[Step]:
    """Yield each way to make a step of so many tokens."""
    for tokens in rows:
        for padded in (True, False):
            batches = [batch for batch in DECODING_M if batch == 1 or tokens // batch > 1]
            yield from (Step.prefill(tokens, batch, padded) for batch in batches)
            if tokens <= max(DECODING_M):
                yield from (Step.decode(tokens, keys, padded) for keys in DECODING_KEYS[target])
