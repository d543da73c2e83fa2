"""Patched mixtures of experts through the backend."""

import copy

import pytest

import tuner
from tests.graph.helpers import fused
from tests.patching.test_experts import assert_same, build


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss", "llama4_text"])
def test_a_patched_model_compiles_as_one_graph(kind):
    model = copy.deepcopy(stock := build(kind))
    tuner.patch(model)
    assert_same(fused(model), stock)
    assert "moe" in {own.op for _, own in tuner.fusions()[-1].calls}
