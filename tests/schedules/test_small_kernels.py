"""The norms, softmax, activations, gating and cosine top-k, at the edges of their types."""

import pytest
import torch

from tests.schedules.samples import for_samples
from tests.schedules.test_kernels import resized
from tuner.measure.operands import Operands
from tuner.ops import get_operator
from tuner.ops.core.dtypes import DTYPES
from tuner.ops.gating.options import GatingSpec
from tuner.schedules.device import find_device


def of(*ops):
    return for_samples(lambda _, workload: workload.op in ops)


def run(kernel, workload, target, change):
    """The results and their references, once `change` has rewritten the first input."""
    op, arguments = get_operator(workload.op), Operands(workload, find_device(target), 0).arguments
    count = len(op.inputs(workload))
    change(arguments[0])
    kernel.at(workload)(*arguments)
    return arguments[count:], op.reference(workload, arguments[:count])


def assert_matches(got, expected, workload):
    tolerance = get_operator(workload.op).tolerance(workload)
    torch.testing.assert_close(
        got.double(), expected.to(got.dtype).double() if got.itemsize == 2 else expected,
        rtol=tolerance.relative, atol=tolerance.absolute, equal_nan=True,
    )  # fmt: skip


@of("silu", "gelu")
def test_activations_over_the_whole_range(kernel, target, candidate, workload):
    every = torch.arange(2**16).short().view(torch.bfloat16).float()
    values = torch.cat([every.nan_to_num(torch.nan, 0, 0), torch.linspace(-20, 20, 2**16)])
    values = values.clamp(*(s * torch.finfo(DTYPES[workload.dtype].torch).max for s in (-1, 1)))
    sized = resized(workload, len(values))
    (got,), (expected,) = run(kernel, sized, target, lambda x: x.copy_(values))
    assert_matches(got, expected, sized)


@of("rms_norm", "layer_norm", "softmax")
def test_large_values_match_float64(kernel, target, candidate, workload):
    def change(x):
        largest = torch.finfo(x.dtype).max
        x[0] = torch.linspace(-1, 1, 64) * largest
        x[1] = largest
        x[2] += 2000
        x[3] = 0
        x[4, 5] = largest
        x[5] *= 2.0**-14

    sized = resized(workload, 6, 64)
    (got, *_), (expected, *_) = run(kernel, sized, target, change)
    assert expected.isfinite().all()
    assert_matches(got, expected, sized)


@of("rms_norm", "layer_norm", "softmax")
def test_nan_stays_in_its_row_and_masks_give_zero(kernel, target, candidate, workload):
    def change(x):
        x[1, 63] = torch.nan
        if workload.op == "softmax":
            x[2, 1:] = x[3] = -torch.inf

    sized = resized(workload, 6, 64)
    (got, *_), (expected, *_) = run(kernel, sized, target, change)
    assert got[1].isnan().all()
    assert_matches(got, expected, sized)


@for_samples(lambda _, w: w.op == "topk_gating" and GatingSpec.of(w).is_plain)
def test_gating_of_logits_that_are_not_finite_or_are_equal(kernel, target, candidate, workload):
    nan, inf = torch.nan, torch.inf
    rows = [
        [nan] * 6, [-inf] * 6, [nan, 0, nan, 0, -inf, nan], [0, inf, 9, inf, 0, 0],
        [-0.0, 0.0, -0.0, 0.0, 0.0, 0.0],
    ]  # fmt: skip
    sized = resized(workload, 5, 6, 3)
    (weights, ids), _ = run(kernel, sized, target, lambda x: x.copy_(torch.tensor(rows)))
    assert ids.tolist() == [[0, 1, 2], [0, 1, 2], [1, 3, 0], [1, 3, 2], [0, 1, 2]]
    even = [1 / 3 if workload.options else 1 / 6] * 3
    expected = [*even, *even, 0.5, 0.5, 0, 0.5, 0.5, 0, *even]
    assert weights.flatten().tolist() == pytest.approx(expected, rel=1e-5)


@of("cosine_topk")
def test_cosines_of_zero_huge_tiny_and_equal_vectors(kernel, target, candidate, workload):
    sized, limits = resized(workload, 3, 700, 8, 6), torch.finfo(DTYPES[workload.dtype].torch)
    queries, vectors, distances, ids = Operands(sized, find_device(target), 0).arguments
    queries[0], queries[1], queries[2] = limits.max, 0, torch.nan
    vectors[:] = -1
    vectors[0, 0], vectors[1, 7], vectors[650] = torch.nan, torch.inf, 0
    vectors[699], vectors[300], vectors[5] = 1, limits.tiny, limits.max / (2 - limits.eps)
    vectors[400, :6] = limits.max
    vectors[400, 6:] = -limits.max
    vectors[9, :3] = 1
    kernel.at(sized)(queries, vectors, distances, ids)
    assert ids.tolist() == [[5, 300, 699, 400, 650, 9], [2, 3, 4, 5, 6, 7], [0, 1, 2, 3, 4, 5]]
    expected = [0, 0, 0, 0.5, 1, 1.25, *[1] * 6, *[2] * 6]
    assert distances.flatten().tolist() == pytest.approx(expected, abs=1e-6)


@for_samples(lambda candidate, workload: workload.op == "swiglu" and workload.shape["k"] % 8)
@pytest.mark.parametrize(("apart", "start"), [(0, 0), (3, 0), (3, 1), (0, 1)])
def test_ragged_rows_that_are_dense_or_apart(kernel, target, candidate, workload, apart, start):
    op, (m, k) = get_operator("swiglu"), workload.shape.values()
    gate, up, out = Operands(workload, find_device(target), 0).arguments
    moved = up.new_empty(start + m * (k + apart))[start:].view(m, -1)[:, :k].copy_(up)
    layout = op.inputs(workload)[1], moved.stride(), moved.data_ptr() % 16
    is_taken = candidate.template.takes_layout(*layout)
    assert is_taken == ((apart, start) != (0, 1))  # dense rows are read as aligned vectors
    kernel(gate, moved if is_taken else up, out)
    assert_matches(out, op.reference(workload, (gate, up))[0], workload)
