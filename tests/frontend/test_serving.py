"""Declared and fused kernels, and packed weights, in a process that has only the serving half."""

import json

import pytest

import tuner
from tests.checkpoints.models import SCHEMES, parts, small_model, write
from tests.helpers import cli, script
from tuner.ops import operators_of
from tuner.ops.declared import saving
from tuner.ops.declared.op import DeclaredOperator
from tuner.schedules.toolchain.checks import ONLY_SERVES

pytestmark = pytest.mark.slow

CALLS = """
import torch, tuner

def results(geglu, linear_gelu_add, checkpoint):
    torch.manual_seed(0)
    x, w, residual = map(torch.randn, [(4, 64), (32, 64), (4, 32)])
    model = tuner.from_pretrained(checkpoint, device="cpu")
    fused = torch.ops.tuner.fused_gemm(x, w, formula="tanh(p0)")
    with torch.no_grad():
        packed = model.model.layers[0].mlp.down_proj(torch.randn(4, 128).half())
    return [t.tolist() for t in (geglu(x), linear_gelu_add(x, w, residual), fused, packed)]
"""
SERVER = """
import json, os, sys, pytest
sys.modules.update(tvm=None, tvm_ffi=None, xgboost=None, cloudpickle=None)
{calls}
print(json.dumps(results(*map(tuner.bundled, ("geglu", "linear_gelu_add")), {checkpoint!r})))
from tuner.cli.main import main
for command in ("doctor", "explain -op gemm --shape 4x8x8 --target cpu", "db best"):
    assert main(command.split()) == 0
for command in ("search -op add --target cpu", "bench", "db verify"):
    assert main(command.split()) == 2
with pytest.raises(Exception, match="can only serve"), tuner.autotune():
    tuner.silu(torch.ones(8))
os.environ["TUNER_PLUGINS"] = "tvm"
assert main(["ops"]) == 2
"""


def test_a_bundle_serves_them_all(examples, run, tmp_path, monkeypatch):
    checkpoint = str(write(tmp_path / "awq", small_model(), SCHEMES["awq"], parts("awq")))
    monkeypatch.setenv("TUNER_BACKENDS", "tvm")
    exec(CALLS, names := {})
    with tuner.autotune(trials=1):
        expected = names["results"](examples.geglu, examples.linear_gelu_add, checkpoint)
    run("bundle", bundle := tmp_path / "bundle")
    variables = {"TUNER_DB": bundle, "TUNER_ON_MISS": "error", "CC": "none", "PATH": ""}
    done = script(SERVER.format(calls=CALLS, checkpoint=checkpoint), env=variables)
    assert json.loads(done.stdout.splitlines()[0]) == expected
    *refusals, last = done.stderr.splitlines()
    assert refusals == [f"error: {ONLY_SERVES}"] * 3 and "`tuner.bundled`" in last
    assert "apache-tvm" not in done.stdout
    assert "lacks the declaration" not in cli("bundle", bundle).stderr

    next(bundle.glob("*/*.so")).write_bytes(b"")
    assert "1 of the bundle's are missing" in cli("doctor", "--db", bundle, status=1).stdout

    monkeypatch.setenv("TUNER_DB", str(bundle))
    with pytest.raises(ValueError, match="'soft_cap'; it has geglu, linear_gelu_add"):
        tuner.bundled("soft_cap")


def test_every_example_is_the_same_after_json(examples):
    ops = operators_of(DeclaredOperator)
    assert len(ops) == 10
    for op in ops:
        read = saving.from_json(json.loads(json.dumps(saving.to_json(op.declaration))))
        for dtype, graph in op.graphs.items():
            assert vars(read.graphs[dtype]) == vars(graph)
        assert DeclaredOperator(read).scalars == op.scalars
