"""The options of a grouped product and of a layer of experts."""

from dataclasses import dataclass, replace
from typing import Any, Self

from tuner.ops.core.operator import Operand, Option, defaults_of
from tuner.ops.core.parsing import choice_parser, number_parser, parse_bool
from tuner.ops.core.workload import Options, Workload
from tuner.ops.gemm import options as gemm
from tuner.ops.gemm.options import BLOCK
from tuner.ops.weights.lowbit.format import CODE_BITS, FP4_GROUPS, LowBitFormat
from tuner.ops.weights.sparse import format as sparse_format
from tuner.ops.weights.sparse.patterns import DENSE, PATTERNS

OAI_SLOPE = 1.702  # of the sigmoid in gpt-oss's gate
SCALED_DTYPES = ("fp8", "int8")

_ACTIVATION = choice_parser(
    ("silu", "gelu", "gelu_tanh", "relu", "relu2", "swiglu_oai"),
    {"swish": "silu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"},
)
GROUPED_OPTIONS = {
    "bias": Option(False, parse_bool, "each group or expert has biases", in_packing=True),
    "transposed": Option(False, parse_bool, "a weight is [E, K, N], and not [E, N, K]"),
    "w_dtype": replace(gemm.OPTIONS["w_dtype"], parse=choice_parser(("none", *CODE_BITS))),
    "w_scale": replace(gemm.OPTIONS["w_scale"], in_packing=True),
    "group_size": gemm.OPTIONS["group_size"],
    "zero_points": gemm.OPTIONS["zero_points"],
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
    sparse: bool
    w_dtype: str  # of a weight's elements, unless it is low-bit
    low_bit: LowBitFormat | None
    w_scale: str  # what shares a scale, if the elements are fp8 or int8
    bias: bool
    transposed: bool
    activation: str
    gated: bool
    interleaved: bool
    limit: float

    @classmethod
    def of(cls, workload: Workload) -> Self:
        return cls.given(workload.dtype, workload.sparsity, workload.options)

    @classmethod
    def given(cls, dtype: str, sparsity: str, options: Options) -> Self:
        values: dict[str, Any] = defaults_of(MOE_OPTIONS) | dict(options)
        codes, *grouping = map(values.pop, gemm.LOW_BIT_OPTIONS)
        is_scaled = values["w_scale"] != "none"
        low_bit = None if is_scaled or codes == "none" else LowBitFormat(codes, dtype, *grouping)
        return cls(dtype, sparsity != DENSE, codes if is_scaled else dtype, low_bit, **values)

    @property
    def parts(self) -> int:
        """The rows of the first weight for each inner value."""
        return 1 + self.gated

    @property
    def scaled(self) -> bool:
        return self.w_scale != "none"

    @property
    def packed(self) -> bool:
        """Whether each expert's weight is blocks of bytes."""
        return self.sparse or bool(self.low_bit)

    @property
    def plain(self) -> bool:
        """Whether a weight is a tensor of x's type."""
        return not (self.scaled or self.packed)

    def weight(self, name: str, count: Any, n: Any, k: Any) -> Operand:
        shape: tuple[Any, ...] = (k, n) if self.transposed else (n, k)
        if self.low_bit:
            shape = self.low_bit.packed_shape(n, k)
        elif self.sparse:
            shape = sparse_format.packed_shape(n, k, self.w_dtype, PATTERNS["2:4"])
        return Operand(name, (count, *shape), "int8" if self.packed else self.w_dtype, weight=True)

    def scale(self, name: str, count: Any, n: Any, k: Any) -> Operand:
        blocks = (n + BLOCK - 1) // BLOCK, (k + BLOCK - 1) // BLOCK
        shape = {"tensor": (), "row": (n,), "block": blocks}[self.w_scale]
        return Operand(f"{name}_scale", (count, *shape), "fp32")


def reconcile(dtype: str, sparsity: str, given: Options) -> Options:
    """Add what the given options imply, drop what has no effect, and refuse what conflicts."""
    options, codes = dict(given), given.get("w_dtype")
    if codes in FP4_GROUPS:
        options.setdefault("group_size", FP4_GROUPS[str(codes)])
    spec = ExpertsSpec.given(dtype, sparsity, options)
    if not spec.low_bit:
        options = {n: v for n, v in options.items() if n not in ("group_size", "zero_points")}
    if spec.scaled and codes not in SCALED_DTYPES[: 1 if spec.w_scale == "block" else 2]:
        raise ValueError("w_scale is for weights in fp8 or int8, and its blocks only for fp8")
    if sparsity not in (DENSE, "2:4"):
        raise ValueError(f"experts may be 2:4, but not {sparsity}")
    if spec.sparse and (spec.low_bit or spec.w_dtype == "fp32"):
        raise ValueError("2:4 is for experts in bf16 or fp16, or in fp8 or int8 with w_scale")
    if spec.transposed and not spec.plain:
        raise ValueError("only weights in x's type can be transposed")
    if not spec.gated and (spec.interleaved or spec.limit or spec.activation == "swiglu_oai"):
        raise ValueError("interleaved, limit and swiglu_oai are for experts with a gate")
    return options
