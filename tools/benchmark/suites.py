"""The suites. An operator adds its own here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tuner.ops import Workload, get_operator

# (N, K) of the qkv, o, gate+up and down projections.
LAYERS = {
    "llama3.2-1b": ((3072, 2048), (2048, 2048), (16384, 2048), (2048, 8192)),
    "llama3.2-3b": ((5120, 3072), (3072, 3072), (16384, 3072), (3072, 8192)),
    "qwen2.5-7b": ((4608, 3584), (3584, 3584), (37888, 3584), (3584, 18944)),
    "qwen2.5-14b": ((7168, 5120), (5120, 5120), (27648, 5120), (5120, 13824)),
}
_SIZES = [2**power for power in range(6, 15)]
_ROWS = [1, 16, *_SIZES]
_ALL_LAYERS = [layer for layers in LAYERS.values() for layer in layers]
_GEMMS = [*((m, n, k) for m in _ROWS for n, k in _ALL_LAYERS), *((s, s, s) for s in _SIZES)]
_ACTIVATIONS = [(m, k) for m in _ROWS for k in sorted({k for _, k in _ALL_LAYERS})]


@dataclass(frozen=True)
class Suite:
    op: str
    dtype: str
    shapes: Sequence[tuple[int, ...]]
    options: Mapping[str, object] = field(default_factory=dict)
    note: str = ""  # what a reader of its page must know of the peer
    peer: str | None = None  # the only vendor whose rows count in the summary

    def workloads(self) -> list[Workload]:
        op = get_operator(self.op)
        return list(dict.fromkeys(op.workload(s, self.dtype, self.options) for s in self.shapes))


_BLOCK = """cuBLASLt's block-scaled mode needs M to be a multiple of 4. Elsewhere the vendor is
torch on unpacked weights, which is no peer, so the summary and the plot leave those rows out."""
_FP4 = "No library multiplies fp4 on Hopper: the vendor is torch, which unpacks it at every call."
_QUANTIZE = """The vendor is eager torch, with a kernel for each step, so the roofline says more
than the speed-up. It assumes that x comes from memory, and an x that stays in L2 can pass it."""

# fp8's scales are per tensor and int8's result is int32, because cuBLASLt is strongest there.
SUITES = {
    "gemm-bf16": Suite("gemm", "bf16", _GEMMS),
    "gemm-fp8": Suite("gemm", "fp8", _GEMMS, {"x_scale": "tensor", "w_scale": "tensor"}),
    "gemm-fp8-row": Suite("gemm", "fp8", _GEMMS),
    "gemm-fp8-block": Suite("gemm", "fp8", _GEMMS, {"x_scale": "block"}, _BLOCK, "cublaslt"),
    "gemm-int8": Suite("gemm", "int8", _GEMMS, {"out_dtype": "int32"}),
    "gemm-fp4": Suite("gemm", "fp4", _GEMMS, note=_FP4),
    "quantize-rows": Suite("quantize_rows", "bf16", _ACTIVATIONS, note=_QUANTIZE),
}
