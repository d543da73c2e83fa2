"""A declared operator has all that a built-in one has."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from tvm import te

import tuner
from tests.helpers import cli, cli_json, script, stored_trials
from tuner.ops import get_operator

PLUGIN = """
from tvm import te
import tuner

@tuner.operator(shape=("m", "k"), dtypes=("fp32", "bf16"))
def softsign_gate(m, k, dtype):
    x, g = te.placeholder((m, k), dtype, "x"), te.placeholder((k,), dtype, "g")
    y = te.compute((m, k), lambda i, j: x[i, j] * g[j] / (1 + te.abs(x[i, j])), "y")
    return te.create_prim_func([x, g, y])
"""


class Recorder(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "tuner":
            self.last = func, args, kwargs
        return func(*args, **kwargs or {})


def cell(text=PLUGIN):
    """Run it as a notebook would, with no file behind it."""
    names = {"__name__": "__main__"}
    exec(text, names)
    return names["softsign_gate"]


def expected(x, g, one=1):
    return x * g / (one + x.abs())


@pytest.fixture
def strictly(monkeypatch):
    monkeypatch.setenv("TUNER_ON_MISS", "error")
    monkeypatch.setenv("TUNER_BACKENDS", "tvm")


@pytest.mark.usefixtures("strictly")
def test_from_a_cell_to_a_tuned_call_in_every_form(target):
    gate, x, g = cell(), torch.randn(4, 8, 200, device=target), torch.randn(200, device=target)
    with pytest.raises(tuner.MissError, match="-op softsign_gate"):
        gate(x, g)
    with tuner.autotune(trials=2):
        gate(x, g)
    compiled = torch.compile(gate, fullgraph=True, dynamic=True, backend="aot_eager")
    loaded = tuner.load("softsign_gate", (32, 200), "fp32", device=target)
    assert loaded.template == f"{target}.map.softsign_gate"
    for function in (gate, compiled, loaded):
        for a, b in ((x, g), (x[1:], g), (x[..., 3:], g[3:]), (x.flatten(0, 1), g)):
            torch.testing.assert_close(function(a, b), expected(a, b))
    out = x.clone()
    assert gate(g=g, x=out, out=out) is out
    torch.testing.assert_close(out, expected(x, g))
    assert gate(x[:0], g).shape == (0, 8, 200)
    if target == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = gate(x, g)
        x.normal_()
        graph.replay()
        torch.testing.assert_close(y, expected(x, g))


def test_gradients_come_from_the_declaration():
    given = [torch.randn(3, 5, requires_grad=True), torch.randn(5, requires_grad=True)]
    wanted = torch.autograd.grad(expected(*given).sum(), given)
    for function in (cell(), torch.compile(cell(), fullgraph=True, backend="aot_eager")):
        torch.testing.assert_close(torch.autograd.grad(function(*given).sum(), given), wanted)


@pytest.mark.usefixtures("strictly")
def test_an_edit_makes_trials_stale_and_no_old_kernel_serves(run_json):
    x, g = torch.randn(8, 64), torch.randn(64)
    with tuner.autotune(trials=1):
        (old := cell())(x, g)
    assert torch.equal(cell(PLUGIN.replace("x, g = ", "# Again.\n    x, g = "))(x, g), old(x, g))
    assert [row["stale"] for row in run_json("db", "best")] == [False]
    new = cell(PLUGIN.replace("(1 + ", "(2 + "))
    assert [row["stale"] for row in run_json("db", "best")] == [True]
    torch.testing.assert_close(new(x, g), expected(x, g, 2))
    with pytest.raises(ValueError, match="declared again"):
        old(x, g)


@pytest.mark.slow
def test_a_graph_that_torch_has_cached_does_not_outlive_an_edit(tmp_path):
    code = """
        import os, torch, tuner
        from tvm import te

        @tuner.operator(shape="n", dtypes="fp32")
        def twice(n, dtype):
            x = te.placeholder((n,), dtype, "x")
            y = te.compute((n,), lambda i: (x[i] * 2).astype(os.environ["RESULT"]))
            return te.create_prim_func([x, y])

        print(torch.compile(lambda x: twice(x).float() + 1, fullgraph=True)(torch.ones(2)).tolist())
    """
    for result in ("float32", "int32"):
        env = {"RESULT": result, "TORCHINDUCTOR_CACHE_DIR": tmp_path / "inductor"}
        assert script(code, env=env).stdout == "[3.0, 3.0]\n"


@pytest.mark.slow
def test_a_plugin_is_searched_bundled_and_not_needed_to_open_its_database(tmp_path, db):
    (tmp_path / "my_ops.py").write_text(PLUGIN)
    (tmp_path / "shapes.csv").write_text("op,m,k\nsoftsign_gate,64,256\n")
    env = {"TUNER_PLUGINS": "my_ops", "PYTHONPATH": f".:{tmp_path}"}
    asked = "--target", "cpu", "-op", "softsign_gate"
    assert "give --shape MxK" in cli("search", *asked, env=env, status=2).stderr
    listed = "--target", "cpu", "--workloads", tmp_path / "shapes.csv", "--trials", 2
    (row,) = cli_json("search", *listed, env=env)
    assert (row["template"], row["rival"]) == ("cpu.map.softsign_gate", None)
    (why,) = cli_json("explain", *asked, "--shape", "50x256", env=env)
    assert why["config"] == row["config"]

    assert "no longer fit" not in cli("bundle", tmp_path / "bundle").stderr
    listed = cli("db", "best")
    assert "not loaded: softsign_gate" in listed.stderr
    assert "k=256,m=64" in listed.stdout and "stale" not in listed.stdout
    trials = len(cli_json("db", "show"))
    assert cli_json("db", "best")[0]["op"] == "softsign_gate"
    cli("db", "prune")
    cli("report", "-o", tmp_path / "report.html")
    cli("db", "export", tmp_path / "all.jsonl")
    cli("db", "import", tmp_path / "all.jsonl", "--db", tmp_path / "other.db")
    assert len(cli_json("db", "show", "--db", tmp_path / "other.db")) == trials > 0

    env |= {"TUNER_DB": tmp_path / "bundle", "TUNER_ON_MISS": "error", "CC": "no-such-compiler"}
    call = "import torch, my_ops; x = torch.ones(60, 250)\n"
    call += "print(my_ops.softsign_gate(x, x[0]).mean())"
    assert script(call, env=env).stdout == "tensor(0.5000)\n"


@pytest.mark.parametrize(("one", "status"), [(1, "ok"), (1.001, "wrong_result")])
def test_a_reference_from_a_cell_judges_the_trials(db, run, one, status):
    given = f'"bf16"), reference=lambda x, g: x * g / ({one} + x.abs()))'
    gate = cell(PLUGIN.replace('"bf16"))', given))
    with tuner.autotune(trials=1):
        gate(torch.randn(8, 64), torch.randn(64))
    trials = stored_trials(db, get_operator("softsign_gate").workload((8, 64), "fp32"))
    assert {trial.status for trial in trials} == {status}
    flags = ("--target", "cpu", "--shape", "8x64", "--dtype", "fp32", "--trials", 1)
    printed = run("search", "-op", "softsign_gate", *flags, status=int(status != "ok"))
    assert ("the operator and its reference disagree" in printed.err) == (status != "ok")


def test_numbers_and_several_results(target, monkeypatch):
    @tuner.operator(shape="n")
    def shifted(n, dtype):
        x, by, scale = (
            te.placeholder((n,), dtype, "x"),
            te.var("by", "int64"),
            te.var("s", "float32"),
        )
        r = te.reduce_axis((0, n))
        y = te.compute((n,), lambda i: (x[(i + by) % n] * scale).astype(dtype))
        return te.create_prim_func([x, by, scale, y, te.compute((), lambda: te.max(x[r], r))])

    x = torch.randn(100, device=target).half()
    wanted = x.roll(-(2**40 % 100)) * 2, x.max()
    torch.testing.assert_close(shifted(x, 2**40, 2), wanted)
    monkeypatch.setenv("TUNER_BACKENDS", "tvm")
    monkeypatch.setenv("TUNER_ON_MISS", "error")
    with tuner.autotune(trials=1):
        torch.testing.assert_close(shifted(x, 2**40, s=2), wanted)
    with pytest.raises(ValueError, match=r"by is 1\.5; it must be a whole number"):
        shifted(x, 1.5, 2)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (
            (torch.ones(2, 5), torch.ones(4)),
            r"g has shape \(4,\); it must be \[k\], .* to match x, which has shape \(2, 5\)",
        ),
        ((torch.ones(2, 6), torch.ones(2, 3)), r"g has shape \(2, 3\); it must be \[k\]"),
        ((torch.ones(5), torch.ones(5)), r"x has shape \(5,\); it must be \[m, k\]"),
        (
            (torch.ones(2, 5), torch.ones(5).bfloat16()),
            "g has dtype torch.bfloat16; it must be torch.float32, since x has dtype torch.float32",
        ),
        (
            (torch.ones(2, 5).half(), torch.ones(5)),
            "x has dtype torch.float16; it must be torch.float32 or torch.bfloat16",
        ),
    ],
)
def test_a_mismatch_names_both_sides(given, message):
    with pytest.raises(ValueError, match=message):
        cell()(*given)


def test_a_built_ins_name_is_refused():
    with pytest.raises(ValueError, match="'linear' is taken by a built-in"):
        cell(PLUGIN.replace("softsign_gate", "linear"))
