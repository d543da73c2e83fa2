"""A compiled graph's calls are ordinary ones: missed, tuned, chosen by their times, and bundled."""

import shlex
import sqlite3

import pytest
import torch
from torch.nn import functional as F

import tuner
from tests.graph.helpers import calls, fused
from tests.helpers import script
from tuner.frontend.graph import backend
from tuner.runtime.misses import flush_misses

MLP = """
import torch
torch.manual_seed(0)
x, gate, up, down = (torch.randn(s) / 4 for s in ((4, 32), (48, 32), (48, 32), (32, 48)))
def mlp(x):
    return x + (torch.nn.functional.gelu(x @ gate.T) * (x @ up.T)) @ down.T
"""
RETIME = """UPDATE standings SET latency_us = ? WHERE confirmation IN (
    SELECT confirmation FROM winners JOIN workloads ON workloads.id = workload WHERE op = ?)"""
exec(MLP, OWN := {})
mlp, x = OWN["mlp"], OWN["x"]


@pytest.mark.slow
def test_misses_are_tuned_by_a_command_and_served_from_a_bundle(db, run, monkeypatch, tmp_path):
    monkeypatch.setenv("TUNER_ON_MISS", "error")
    with pytest.raises(tuner.MissError, match="fused_gemm 4x48x32") as raised:
        fused(mlp)(x)
    _, *advice = shlex.split(str(raised.value).split("`")[1])
    run(*advice, "--trials", 1, "--backend", "tvm")
    source = run("explain", *advice[1:-2], "--source").out
    assert "w0.sums(i0, i1) = " in source and "TIR of cpu." in source
    monkeypatch.setenv("TUNER_ON_MISS", "warn")
    with pytest.warns(tuner.MissWarning, match="gemm 4x32x48 fp32 residual=true"):
        torch.testing.assert_close(fused(mlp)(x), mlp(x))
    flush_misses()
    run("search", "--misses", "--target", "cpu", "--threads", 1, "--trials", 1, "--backend", "tvm")
    run("bundle", tmp_path / "bundle")
    monkeypatch.setenv("TUNER_DB", str(tmp_path / "bundle"))
    monkeypatch.setenv("TUNER_ON_MISS", "error")
    served = script(
        f"{MLP}\ntorch.testing.assert_close(torch.compile(mlp, backend='tuner')(x), mlp(x))\n"
        "import tuner; print(tuner.fusions()[0])"
    )
    assert served.stdout.startswith("2 calls:"), served.stderr
    assert served.stdout.endswith("left to Inductor: nothing\n")


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize(("fused_us", "expected"), [(1, 1), (1e6, 0)])
def test_the_stored_times_decide_whether_to_fuse(db, monkeypatch, fused_us, expected):
    with tuner.autotune(1, ["tvm"]):
        torch.testing.assert_close(fused(mlp)(x), mlp(x))
    with sqlite3.connect(db) as connection:
        connection.execute(RETIME, (fused_us, "fused_gemm"))
    torch.compiler.reset()
    monkeypatch.setenv("TUNER_ON_MISS", "error")
    torch.testing.assert_close(fused(mlp)(x), mlp(x))
    report = tuner.fusions()[-1]
    assert calls() == ({"fused_gemm": 1, "gemm": 1} if expected else {"gemm": 3, "fused_rows": 1})
    assert ("takes 1000015.0 us, and its parts" in str(report)) != expected


@pytest.mark.usefixtures("uncompiled")
def test_a_fusion_that_loses_leaves_only_its_tuned_parts(db, monkeypatch):
    layer = torch.nn.Sequential(torch.nn.Linear(32, 48), torch.nn.GELU())
    with tuner.autotune(1, ["tvm"]):
        fused(layer)(x)
    with sqlite3.connect(db) as connection:
        connection.execute(RETIME, (1e6, "fused_gemm"))
    torch.compiler.reset()
    monkeypatch.setenv("TUNER_ON_MISS", "error")
    torch.testing.assert_close(fused(layer)(x), layer(x))
    assert calls() == {"gemm": 1, "fused_rows": 1}


def test_torchs_cache_serves_a_graph_until_the_database_changes(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    rewritten, fuse = [], backend.fuse
    monkeypatch.setattr(backend, "fuse", lambda module: rewritten.append(1) or fuse(module))
    for step, count in enumerate((1, 1, 2)):
        flush_misses()
        if step == 2:
            with tuner.autotune(1, ["tvm"]):
                tuner.add(x, x)
        torch.compiler.reset()
        before = tuner.fusions()[-1:]
        torch.testing.assert_close(fused(mlp)(x), mlp(x))
        assert (len(rewritten), calls()) == (count, {"fused_gemm": 1, "gemm": 1})
        assert not any(tuner.fusions()[-1] is report for report in before)


def test_a_graph_that_needs_gradients_is_inductors():
    before, w = tuner.fusions(), torch.randn(8, 32, requires_grad=True)
    with torch.enable_grad():
        fused(lambda x: F.linear(x, w).tanh())(x).sum().backward()
        torch.testing.assert_close(w.grad, *torch.autograd.grad(F.linear(x, w).tanh().sum(), w))
    assert tuner.fusions() == before


@pytest.mark.gpu
def test_cuda_graphs_see_new_inputs_and_weights(monkeypatch):
    monkeypatch.setenv("TUNER_ON_MISS", "error")
    layers = [torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.LayerNorm(64)]
    model = torch.nn.Sequential(*layers).cuda()
    fast = fused(model, mode="reduce-overhead")
    with tuner.autotune(1, ["tvm"]):
        for _ in range(4):
            model[0].weight.normal_()
            given = torch.randn(5, 64, device="cuda")
            torch.testing.assert_close(fast(given), model(given), rtol=1e-3, atol=1e-3)
    assert calls()["fused_rows"] == 1
