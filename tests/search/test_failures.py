"""A bad candidate is one failed trial with its reason, and the search goes on."""

import pytest
import torch

import tuner
from tests.helpers import GEMM, assert_linear, cli_json, operands, stored_trials, stored_winner
from tests.search.faulty import FAULTS, Faulty, Uncompilable
from tuner.schedules import TEMPLATES
from tuner.schedules.device import find_device
from tuner.search.outcomes import Result
from tuner.search.settings import Settings
from tuner.search.sweep import search

WORKLOAD = GEMM.workload((64, 128, 256), "fp32")


@pytest.fixture
def run(db, monkeypatch):
    def run(template, backends, target="cpu", **settings):
        monkeypatch.setitem(TEMPLATES, template.name, template)
        chosen = Settings(backends=frozenset(backends), **settings)
        return search([WORKLOAD], find_device(target), db, chosen)[0]

    return run


@pytest.mark.slow
def test_each_fault_is_one_failed_trial(run, db):
    outcome = run(Faulty(*FAULTS, "none"), ["faulty"], patience_s=4)
    trials = {trial.config["fault"]: trial for trial in stored_trials(db, WORKLOAD)}
    assert len(trials) == len(stored_trials(db, WORKLOAD)) == len(FAULTS) + 1
    for fault, (status, reason) in FAULTS.items():
        assert (trials[fault].status, trials[fault].latency_us) == (status, None)
        assert reason in trials[fault].error
    assert outcome.result == Result.TUNED
    assert [s.trial for s in stored_winner(db, WORKLOAD).standings] == [trials["none"]]

    shown = cli_json("db", "show", "--shape", "64x128x256", "--top", "1")
    assert [row["status"] for row in shown] == ["ok", *(status for status, _ in FAULTS.values())]
    x, w = operands(64, 128, 256, torch.float32, "cpu")
    assert_linear(tuner.gemm(x, w), x, w)  # with the scratch that the template asks for


@pytest.mark.gpu
def test_the_gpu_is_usable_after_an_illegal_access(run, db):
    run(Faulty("past_the_end", "illegal_access", "none"), ["faulty"], "cuda")
    statuses = [trial.status for trial in stored_trials(db, WORKLOAD, "cuda")]
    assert statuses[0] == "wrong_result"
    assert statuses[1] in ("run_error", "crash")
    assert statuses[2] == "ok"


def test_a_finalist_that_is_wrong_at_a_ragged_size_cannot_win(run, db):
    run(Faulty("ragged_only"), ["faulty", "torch"])
    passed, failed = [trial for trial in stored_trials(db, WORKLOAD) if trial.backend == "faulty"]
    assert (passed.status, failed.status) == ("ok", "wrong_result")
    assert "at gemm 61x125x253" in failed.error
    assert [s.trial.backend for s in stored_winner(db, WORKLOAD).standings] == ["torch"]
    assert run(Faulty("ragged_only"), ["faulty", "torch"]).result == Result.UNCHANGED


def test_a_vendor_win_does_not_hide_that_nothing_compiled(run, db, monkeypatch):
    for name in ("cpu.gemm", "cpu.panel_gemm"):
        monkeypatch.delitem(TEMPLATES, name)
    outcome = run(Uncompilable(), ["tvm", "torch"], trials=6)
    vendor, *ours = stored_trials(db, WORKLOAD)
    assert vendor.status == "ok"
    assert [(t.status, t.error) for t in ours] == [
        ("compile_error", "ValueError: this schedule is impossible")
    ] * 5
    assert outcome.result == Result.FAILED
    assert "every generated kernel failed" in outcome.detail
