"""Which kernel serves a call, and what happens when none does."""

import json
import os
import time

import pytest
import torch

import tuner
from tests.helpers import (
    GEMM,
    assert_linear,
    cli_json,
    execute,
    finish,
    operands,
    place_vendor,
    script,
    start,
    stored_trials,
)
from tuner.candidates import Candidate
from tuner.runtime.misses import flush_misses
from tuner.search_db import Database

SHAPE = (64, 128, 256)


def fp32(*shape):
    return operands(*shape, torch.float32, "cpu")


def counted(db):
    flush_misses()
    with Database(db) as database:
        return {tuple(w["shape"][name] for name in "mnk"): n for _, w, n in database.misses()}


def test_a_miss_runs_on_torch_warns_once_and_is_counted(db):
    with pytest.warns(tuner.MissWarning, match="tuner search --target cpu -op gemm") as caught:
        for m in (8, 8, 8, 9):
            inputs = fp32(m, 16, 32)
            assert_linear(tuner.gemm(*inputs), *inputs)
    assert [warning.filename for warning in caught] == [__file__]
    assert counted(db) == {(8, 16, 32): 3, (9, 16, 32): 1}


def test_misses_are_written_at_exit_and_listed(db, tmp_path):
    elsewhere = {"TUNER_MISSES": tmp_path / "misses.db", "TUNER_ON_MISS": "ignore"}
    call = "import torch, tuner; [tuner.gemm(torch.ones(2, 3), torch.ones(4, 3)) for _ in range(5)]"
    assert script(call, env=elsewhere).stderr == ""
    (row,) = cli_json("db", "misses", env=elsewhere)
    assert (row["shape"], row["dtype"], row["calls"]) == ({"m": 2, "n": 4, "k": 3}, "fp32", 5)
    assert not db.exists()


@pytest.mark.parametrize(
    "shape", [(129, 128, 256), (31, 128, 256), (64, 257, 256), (4096, 128, 256)]
)
def test_a_far_size_is_a_counted_miss(tuned_cpu, monkeypatch, shape):
    inputs = fp32(*shape)
    with pytest.raises(tuner.MissError, match=f"--shape {'x'.join(map(str, shape))} --dtype fp32"):
        tuner.gemm(*inputs)
    monkeypatch.delenv("TUNER_ON_MISS")
    with pytest.warns(tuner.MissWarning):
        assert_linear(tuner.gemm(*inputs), *inputs)
    assert counted(tuned_cpu) == {shape: 2}


def test_other_options_threads_and_devices_do_not_share_records(tuned_cpu):
    x, w = fp32(*SHAPE)
    tuner.gemm(x, w)
    with pytest.raises(tuner.MissError, match="bias=true"):
        tuner.gemm(x, w, w[:, 0])
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(threads + 1)
        with pytest.raises(tuner.MissError, match=f"{threads + 1} threads"):
            tuner.gemm(x, w)
    finally:
        torch.set_num_threads(threads)
    execute(tuned_cpu, "UPDATE devices SET name = 'another CPU'")
    with pytest.raises(tuner.MissError):
        tuner.gemm(x[:-1], w)


def test_the_nearest_record_in_log_distance_serves(tuned_cpu):
    near = {"k": 256, "m": 128, "n": 128}
    encoded = json.dumps(near, separators=(",", ":"))
    execute(tuned_cpu, "UPDATE workloads SET shape = ? WHERE shape LIKE '%1001%'", encoded)
    at = {
        m: tuner.load("gemm", (m, 128, 256), "bf16", device="cpu").latency_us
        for m in (64, 90, 91, 128)
    }
    assert at[64] == at[90] != at[91] == at[128]


def test_a_neighbours_losing_torch_hides_no_miss(tuned_cpu, monkeypatch):
    def backend(m):
        return tuner.load("gemm", (m, *SHAPE[1:]), "fp32", device="cpu").backend

    monkeypatch.setenv("TUNER_BACKENDS", "all")
    monkeypatch.setattr(Candidate, "serves", lambda candidate, *_: not candidate.generated)
    place_vendor(tuned_cpu, first=False)
    assert backend(SHAPE[0]) == "torch"
    with pytest.raises(tuner.MissError):
        backend(SHAPE[0] + 1)
    place_vendor(tuned_cpu, first=True)
    assert backend(SHAPE[0] + 2) == "torch"


def test_dispatch_takes_the_winner_unless_backends_forbid_it(tuned_cpu, monkeypatch):
    place_vendor(tuned_cpu, first=True)
    chosen = []
    for backends in ("", "tvm", "TORCH"):
        monkeypatch.setenv("TUNER_BACKENDS", backends)
        chosen.append(tuner.load("gemm", SHAPE, "fp32", device="cpu").backend)
        with torch.profiler.profile() as profile:
            tuner.gemm(*fp32(*SHAPE))
        assert any(event.name == "aten::mm" for event in profile.events()) == (backends != "tvm")
    assert chosen == ["torch", "tvm", "torch"]


def test_a_weight_is_not_copied_where_torch_can_take_it(tuned_cpu, monkeypatch):
    monkeypatch.delenv("TUNER_BACKENDS")
    place_vendor(tuned_cpu, first=False)
    x, w = fp32(*SHAPE)
    for weight, on_torch in ((w, False), (w.T.contiguous().T, True)):
        with torch.profiler.profile() as profile:
            y = tuner.gemm(x, weight)
        assert any(event.name == "aten::mm" for event in profile.events()) == on_torch
        assert_linear(y, x, w)


def test_a_miss_notices_a_later_search(run, db, monkeypatch):
    monkeypatch.setenv("TUNER_ON_MISS", "error")
    inputs = fp32(8, 16, 32)
    with pytest.raises(tuner.MissError):
        tuner.gemm(*inputs)
    run("search", "--target", "cpu", "-op", "gemm", "--shape", "8x16x32", "--trials", "1")
    time.sleep(0.5)
    assert_linear(tuner.gemm(*inputs), *inputs)


def test_autocast_does_not_change_the_result_type(monkeypatch):
    monkeypatch.setenv("TUNER_ON_MISS", "ignore")
    with torch.autocast("cpu"):
        assert tuner.gemm(*fp32(2, 3, 4)).dtype == torch.float32


@pytest.mark.parametrize(("name", "value"), [("TUNER_ON_MISS", "panic"), ("TUNER_BACKENDS", "tmv")])
def test_a_mistyped_variable_is_named(tuned_cpu, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"{name}.*{value}"):
        tuner.gemm(*fp32(*SHAPE))


X, W = torch.ones(2, 4), torch.ones(3, 4)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": X.numpy()}, TypeError, "x must be a torch.Tensor, not ndarray"),
        ({"w": None}, TypeError, "w must be a torch.Tensor, not None"),
        ({"bias": True}, TypeError, "bias must be a torch.Tensor, not bool"),
        ({"x": X.double()}, TypeError, "x has dtype torch.float64; gemm takes bf16, fp16, fp32"),
        ({"w": W.half()}, TypeError, "w has dtype torch.float16; it must match x, torch.float32"),
        ({"w": W.to_sparse()}, TypeError, "w is a torch.sparse_coo tensor; it must be dense"),
        ({"w": W.to("meta")}, ValueError, "w is on meta"),
        ({"w": W.T}, ValueError, r"x has shape \(2, 4\); it must be \[\.\.\., 3\]"),
        ({"w": W[0]}, ValueError, r"w has shape \(4,\); it must be \[N, K\]"),
        ({"x": X[0, 0]}, ValueError, r"x has shape \(\)"),
        ({"bias": W[0]}, ValueError, r"bias has shape \(4,\); it must be \[3\]"),
        ({"out": X}, ValueError, r"out has shape \(2, 4\); it must be \(2, 3\)"),
        ({"out": torch.ones(2, 3).half()}, TypeError, "out has dtype torch.float16"),
        ({"out": torch.ones(3).expand(2, 3)}, ValueError, "must not share memory"),
        ({"out": torch.ones(2, 3), "w": W.clone().requires_grad_()}, ValueError, "gradient"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        tuner.gemm(**{"x": X, "w": W} | arguments)


def test_load_resolves_once(tuned, target):
    kernel = tuner.load("gemm", shape=SHAPE, dtype=torch.float16, device=target, bias=True)
    assert (kernel.backend, kernel.latency_us > 0) == ("tvm", True)
    tuned.unlink()
    for m in (64, 1, 1000):
        x, w, bias = operands(m, 128, 256, torch.float16, target, bias=True)
        assert_linear(kernel(x, w, bias), x, w, bias)
    assert_linear(kernel(x[0], w, bias=bias, out=torch.empty_like(bias)), x[0], w, bias)
    for wrong in ((x, w), (x, w[:64], bias[:64]), (x.float(), w.float(), bias.float())):
        with pytest.raises(ValueError, match="this kernel is for gemm 64x128x256 fp16 bias=true"):
            kernel(*wrong)
    with pytest.raises(
        TypeError, match="takes only x, w, bias, x_scale, w_scale, residual and out"
    ):
        kernel(x, w, scale=bias)


def test_load_reports_a_miss_once(db, monkeypatch):
    with pytest.warns(tuner.MissWarning):
        kernel = tuner.load("gemm", "2x3x4", "float32", device="cpu")
    assert torch.equal(kernel(X, W), torch.full((2, 3), 4.0))
    assert (kernel.backend, counted(db)) == ("torch", {(2, 3, 4): 1})
    monkeypatch.setenv("TUNER_ON_MISS", "error")
    with pytest.raises(tuner.MissError):
        tuner.load("gemm", "2x3x4", "float32", device="cpu")


def test_autotune_tunes_each_workload_once(db, target, monkeypatch):
    monkeypatch.setenv("TUNER_BACKENDS", "tvm")
    monkeypatch.setenv("TUNER_ON_MISS", "error")
    inputs = operands(24, 40, 56, torch.bfloat16, target)
    with pytest.raises(tuner.MissError):
        tuner.gemm(*inputs)
    for trials in (2, 5):
        with tuner.autotune(trials=trials, backends=["tvm"]):
            assert_linear(tuner.gemm(*inputs), *inputs)
    assert_linear(tuner.gemm(*inputs), *inputs)
    trials = stored_trials(db, GEMM.workload((24, 40, 56), "bf16"), target)
    assert [trial.backend for trial in trials] == ["tvm", "tvm"]
    with pytest.raises(tuner.MissError):  # outside the block, a call never searches
        tuner.gemm(*operands(240, 40, 56, torch.bfloat16, target))


def test_autotune_in_a_plain_script_leaves_the_process_as_it_was(tmp_path):
    (tmp_path / "plain.py").write_text(
        "import os, sys, torch, tuner\n"
        "from loguru import logger\n"
        "lines = []\n"
        "logger.add(lines.append)\n"
        "state = lambda: (torch.get_num_threads(), os.sched_getaffinity(0), dict(os.environ),\n"
        "                 torch.get_rng_state().tolist(), sys.excepthook)\n"
        "import xgboost\n"
        "before = state()\n"
        "with tuner.autotune(trials=2, backends='tvm'):\n"
        "    tuner.gemm(torch.ones(64, 64), torch.ones(64, 64))\n"
        "print(state() == before, len(lines), 'tvm' in sys.modules)\n"
    )
    assert finish(start(tmp_path / "plain.py")).stdout == "True 1 False\n"


def test_cpu_kernels_run_on_torchs_threads(tuned_cpu):
    """A second pool of threads would spin against torch's."""
    inputs = fp32(*SHAPE)
    torch.ones(1 << 20).exp()  # starts torch's team
    before = set(os.listdir("/proc/self/task"))
    tuner.gemm(*inputs)
    assert set(os.listdir("/proc/self/task")) <= before


@pytest.mark.parametrize(
    ("arguments", "error"),
    [({"trials": 0}, ValueError), ({"trials": "8"}, TypeError), ({"backends": ["x"]}, ValueError)],
)
def test_bad_autotune_arguments(arguments, error):
    with pytest.raises(error, match=next(iter(arguments))), tuner.autotune(**arguments):
        pass


def test_a_miss_says_when_nothing_is_where_tuner_db_points(db, monkeypatch):
    monkeypatch.setenv("TUNER_ON_MISS", "error")
    with pytest.raises(tuner.MissError, match="TUNER_DB names it, but nothing is there"):
        tuner.gemm(torch.ones(2, 8), torch.ones(8, 8))
