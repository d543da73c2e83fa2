"""How a router scores and chooses experts, and its limits."""

from dataclasses import dataclass
from typing import Self

from tuner.ops.core.operator import Option, with_defaults
from tuner.ops.core.parsing import choice_parser, number_parser, parse_bool
from tuner.ops.core.workload import Workload

MOST_EXPERTS, MOST_CHOSEN, MOST_GROUPS = 1024, 32, 64
LEAST_TOTAL = 1e-20  # added to a sum of chosen scores that may all be zero, as models do


def _parse_count(name: str, value: object) -> int:
    text = "1" if value is None else str(value).strip()
    if not text.isdecimal() or not 1 <= int(text) <= MOST_GROUPS:
        raise ValueError(f"{name} must be a whole number from 1 to {MOST_GROUPS}, not {value!r}")
    return int(text)


OPTIONS = {
    "renormalize": Option(False, parse_bool, "the k weights sum to one"),
    "scoring": Option(
        "softmax", choice_parser(("softmax", "sigmoid"), {"none": "softmax"}), "of the logits"
    ),
    "bias": Option(False, parse_bool, "a vector is added to the scores, only to choose"),
    "groups": Option(1, _parse_count, "the experts come in so many equal groups"),
    "top_groups": Option(1, _parse_count, "only so many of those may be chosen from"),
    "scale": Option(1.0, number_parser(1.0), "multiplies the weights, last of all"),
}


@dataclass(frozen=True)
class GatingSpec:
    """A group's score is that of its best expert or, with a bias, the sum of its best two."""

    k: int
    renormalize: bool
    scoring: str
    bias: bool
    groups: int
    top_groups: int
    scale: float

    @classmethod
    def of(cls, workload: Workload) -> Self:
        return cls(workload.shape["k"], **with_defaults(OPTIONS, workload))

    def flaw(self, experts: int) -> str | None:
        """Why it cannot choose among so many experts."""
        k, groups = self.k, self.groups
        if not 1 <= experts <= MOST_EXPERTS:
            return f"gating takes 1 to {MOST_EXPERTS} experts, not {experts}"
        if (most := min(experts, MOST_CHOSEN)) < k or k < 1:
            return f"k is {k}; with {experts} experts it must be from 1 to {most}"
        if groups > 1 and (experts % groups or experts < groups * (2 if self.bias else 1)):
            least = " of two or more" if self.bias else ""
            return f"{experts} experts make no {groups} equal groups{least}"
        if k > (most := experts // groups * self.top_groups):
            return f"k is {k}, but the top groups have only {most} experts"
        return None

    @property
    def is_plain(self) -> bool:
        """Whether the weights are only the largest of a softmax, renormalised or not."""
        return (self.scoring, self.bias, self.groups, self.scale) == ("softmax", False, 1, 1)
