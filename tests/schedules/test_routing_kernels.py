"""Hopper's gating with the routing options: sigmoid scores, a bias, groups and a scale."""

import pytest

from tests.helpers import H100
from tests.schedules import test_kernels
from tests.schedules.test_cubins import compile_for
from tests.schedules.test_kernels import check, resized
from tuner.candidates import Candidate
from tuner.ops import get_operator
from tuner.ops.core.parsing import parse_pairs
from tuner.schedules import TEMPLATES

GATING, TEMPLATE = get_operator("topk_gating"), TEMPLATES["hopper.topk_gating"]
DEEPSEEK = "scoring=sigmoid bias=1 groups=8 top_groups=4 renormalize=1 scale=2.5"
SAMPLES = [
    (
        Candidate(TEMPLATE, TEMPLATE.config_type(*knobs)),
        GATING.workload((512, 128, 8), dtype, parse_pairs([options], "")),
    )
    for dtype, options, knobs in (
        ("fp32", DEEPSEEK, (32, 8, "rounds", True)),
        ("bf16", DEEPSEEK, (256, 1, "counting", False)),
        ("bf16", "scoring=sigmoid", (8, 16, "rounds", False)),
        ("fp16", "bias=1 renormalize=1", (128, 2, "counting", True)),
        ("bf16", "groups=4 top_groups=1 scale=16", (16, 12, "rounds", False)),
        ("fp16", "groups=64 top_groups=9 renormalize=1", (512, 4, "counting", False)),
    )
]
THREE_GROUPS = (  # which leave a quarter of the threads with no expert
    Candidate(TEMPLATE, TEMPLATE.config_type(16, 16, "rounds", False)),
    GATING.workload((512, 96, 8), "fp32", {"bias": True, "groups": 3, "top_groups": 2}),
)
SHAPES = [
    *test_kernels.SHAPES["topk_gating"],
    *((37, 128, 8), (70, 192, 5), (33, 40, 3), (5, 6, 4), (130, 99, 32)),
]


def for_each(samples):
    return pytest.mark.parametrize(("candidate", "workload"), samples, ids=str)


@for_each([*SAMPLES, THREE_GROUPS])
def test_a_sample_compiles_with_no_spills(candidate, workload):
    assert candidate.accepts(workload, H100)
    assert compile_for(candidate, workload, H100).spilled_bytes == 0


@pytest.mark.parametrize("groups", [2, 3, 8, 33, 64])
def test_groups_of_any_size_have_a_config(groups):
    options = {"groups": groups, "top_groups": 1}
    for size in (1, 2, 5, 13, 1024 // groups):
        assert TEMPLATE.configs(GATING.workload((8, groups * size, 1), "bf16", options), H100)


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["cuda"])
@for_each([*SAMPLES, THREE_GROUPS])
def test_awkward_sizes_ties_and_values_that_are_not_finite(kernel, target, candidate, workload):
    valid = [own for shape in SHAPES if not GATING.flaw(own := resized(workload, *shape))]
    taken = [own for own in valid if candidate.serves(own, workload, H100)]
    assert len(taken) >= 3
    for sized in taken:
        check(kernel, sized, target)


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["cuda"])
@for_each([sample for sample in SAMPLES if test_kernels.starts_early(*sample)])
def test_an_early_start_sees_the_logits_and_the_bias(kernel, target, candidate, workload):
    run = test_kernels.test_an_early_start_sees_what_the_last_kernel_wrote
    run(kernel, target, candidate, workload)
