"""The reference of cosine top-k, and what its check forgives."""

import pytest
import torch

from tuner.measure.operands import Operands
from tuner.measure.results import WrongResultError
from tuner.ops import get_operator
from tuner.ops.cosine_topk import reference as cosine_torch
from tuner.schedules.device import find_device

COSINE = get_operator("cosine_topk")


def test_blocks_give_what_one_sort_does(monkeypatch):
    monkeypatch.setattr(cosine_torch, "_BLOCK", 200)
    queries, vectors = torch.randn(40, 12), torch.randn(150, 12).repeat(2, 1)
    whole = 1 - torch.cosine_similarity(queries[:, None].double(), vectors.double(), dim=-1)
    expected = whole.sort(stable=True)
    distances, ids = cosine_torch.nearest(queries, vectors, 30)
    assert torch.equal(ids, expected.indices[:, :30].int())
    torch.testing.assert_close(distances, expected.values[:, :30].float())
    torch.testing.assert_close(
        cosine_torch.distances_to(queries, vectors, ids), expected.values[:, :30]
    )


@pytest.mark.parametrize(
    ("ids", "passes"),
    [
        ([0, 1, 2, 3], True),
        ([0, 1, 2, 4], True),  # as near as fp32 can tell
        ([1, 0, 2, 3], False),  # twins in the wrong order
        ([0, 1, 2, 5], False),  # the later twin, without the earlier
        ([0, 1, 2, 6], False),  # too far
        ([0, 0, 2, 4], False),
        ([0, 1, 2, 7], False),
        ([0, 1, 2, -4], False),
    ],
)
def test_only_near_ties_may_go_either_way(monkeypatch, ids, passes):
    def fill(workload, inputs, generator):
        slopes = torch.tensor([0, 0, 0.2, 0.5, 0.5 + 2**-22, 0.5, 0.5001])
        inputs[0].copy_(torch.tensor([1, 0]))
        inputs[1].copy_(torch.stack([torch.ones(7), slopes], 1))

    monkeypatch.setattr(COSINE, "fill", fill)
    workload = COSINE.workload((1, 7, 2, 4), "fp32")
    data = Operands(workload, find_device("cpu"), 0)
    data.arguments[2].copy_(COSINE.reference(workload, data.arguments[:2])[0])
    data.arguments[3].copy_(torch.tensor(ids))
    if passes:
        data.check(COSINE.tolerance(workload))
    else:
        with pytest.raises(WrongResultError, match="elements of ids are wrong"):
            data.check(COSINE.tolerance(workload))
