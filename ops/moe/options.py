"""The options of a grouped product and of a layer of experts."""

from dataclasses import dataclass
from typing import Self

from tuner.ops.core.operator import Option, with_defaults
from tuner.ops.core.parsing import choice_parser, number_parser, parse_bool
from tuner.ops.core.workload import Workload

OAI_SLOPE = 1.702  # of the sigmoid in gpt-oss's gate

_ACTIVATION = choice_parser(
    ("silu", "gelu", "gelu_tanh", "relu", "relu2", "swiglu_oai"),
    {"swish": "silu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"},
)
GROUPED_OPTIONS = {
    "bias": Option(False, parse_bool, "each group or expert has biases", in_packing=True),
    "transposed": Option(False, parse_bool, "a weight is [E, K, N], and not [E, N, K]"),
}
MOE_OPTIONS = GROUPED_OPTIONS | {
    "activation": Option("silu", _ACTIVATION, "of the gate"),
    "gated": Option(True, parse_bool, "there is an up beside the gate", in_packing=True),
    "interleaved": Option(False, parse_bool, "the gate's and the up's rows alternate"),
    "limit": Option(0.0, number_parser(0.0), "on the gate and the up's size; 0 is none"),
}


@dataclass(frozen=True)
class ExpertsSpec:
    """All that a workload says besides its sizes."""

    dtype: str
    bias: bool
    transposed: bool
    activation: str
    gated: bool
    interleaved: bool
    limit: float

    @classmethod
    def of(cls, workload: Workload) -> Self:
        return cls(workload.dtype, **with_defaults(MOE_OPTIONS, workload))

    @property
    def parts(self) -> int:
        """The rows of the first weight for each inner value."""
        return 1 + self.gated

    def weight_shape(self, count: int, n: int, k: int) -> tuple[int, int, int]:
        return (count, k, n) if self.transposed else (count, n, k)
