"""The rate that bounds a workload."""

import pytest

from tests.helpers import H100
from tuner.ops import get_operator
from tuner.reports.roofline import Roofline, peaks_of


@pytest.mark.parametrize(
    ("name", "kind"),
    [("quant_gemv", "int8"), ("gemm", "bf16"), ("fused_gemm", "bf16"), ("qkv_gemm", "bf16")],
)
def test_only_the_gemv_multiplies_ggmls_formats_as_integers(name, kind):
    op, peaks = get_operator(name), peaks_of(H100)
    workload = op.workload([256] * len(op.size_names), "bf16", {"w_dtype": "q4_k"})
    assert Roofline.of(workload, peaks).compute_us == op.flops(workload) / peaks.operations[kind]


def test_sparse_experts_in_fp8_have_four_times_the_rate():
    op, shape = get_operator("moe"), (4096, 128, 8, 2048, 768)
    sparse = op.workload(shape, "bf16", {"w_dtype": "fp8", "w_scale": "row"}, "2:4")
    dense, quick = (
        Roofline.of(own, peaks_of(H100)) for own in (op.workload(shape, "bf16"), sparse)
    )
    assert dense.compute_us == pytest.approx(4 * quick.compute_us)
