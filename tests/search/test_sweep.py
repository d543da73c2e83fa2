import time
from contextlib import nullcontext

import numpy as np
import pytest

from tests.helpers import GEMM, execute, stored_trials, stored_winner
from tuner.measure.measurer import Measurer
from tuner.schedules import templates_of
from tuner.schedules.device import find_device
from tuner.search.model import features
from tuner.search.outcomes import Result
from tuner.search.settings import Settings, parse_duration
from tuner.search.space import SearchSpace, candidates_of
from tuner.search.sweep import search
from tuner.speedups import CPU_CALL_US

TUNED = GEMM.workload((64, 128, 256), "fp32")


def run(db, workloads, target="cpu", report=lambda progress: None, **settings):
    outcomes = search(workloads, find_device(target), db, Settings(**settings), report)
    return [outcome.result for outcome in outcomes]


def test_trials_record_how_they_were_made(tuned, target):
    trials = stored_trials(tuned, TUNED, target)
    assert [trial.status for trial in trials] == ["ok"] * 4
    assert (trials[0].template, trials[0].kernel) == ("vendor.torch_gemm", None)
    for trial in (trial for trial in trials if trial.backend == "tvm"):
        assert {"apache-tvm", "torch", "timing", "tir-tuner"} <= trial.provenance.versions.keys()
        assert ("nvrtc" in trial.provenance.versions) == (target == "cuda")
    backends = {s.trial.backend for s in stored_winner(tuned, TUNED, target).standings}
    assert backends == {"tvm", "torch"} | ({"cublaslt"} if target == "cuda" else set())


def test_a_spent_budget_does_nothing(tuned_cpu, monkeypatch):
    before = tuned_cpu.read_bytes()
    monkeypatch.setenv("CC", "no-such-compiler")
    assert (
        run(tuned_cpu, [TUNED], trials=4) == run(tuned_cpu, [TUNED], trials=2) == [Result.UNCHANGED]
    )
    assert tuned_cpu.read_bytes() == before


def test_a_larger_budget_adds_only_new_configs(tuned_cpu):
    reports = []
    assert run(tuned_cpu, [TUNED], report=reports.append, trials=7) == [Result.TUNED]
    trials = stored_trials(tuned_cpu, TUNED)
    assert len(trials) == len({str(trial.config) for trial in trials}) == 7
    assert [report.done for report in reports] == [0, 1 / 3, 2 / 3, 1]
    assert reports[-1].comparison.rival_us == trials[0].latency_us
    best_us = min(trial.latency_us for trial in trials[1:])
    assert reports[-1].comparison.generated_us == best_us + CPU_CALL_US


def test_backends_add_up(db):
    run(db, [TUNED], trials=2, backends=frozenset(["tvm"]))
    assert [trial.backend for trial in stored_trials(db, TUNED)] == ["tvm", "tvm"]
    run(db, [TUNED], trials=2)  # the budget is spent, but the baseline has had no trial
    assert [trial.backend for trial in stored_trials(db, TUNED)] == ["tvm", "tvm", "torch"]
    assert {s.trial.backend for s in stored_winner(db, TUNED).standings} == {"tvm", "torch"}


def test_a_new_shape_starts_from_its_neighbour(tuned_cpu):
    execute(tuned_cpu, "DELETE FROM winners WHERE workload != 3")
    standings = stored_winner(tuned_cpu, TUNED).standings
    larger = TUNED.resized({"m": 96})
    run(tuned_cpu, [larger], trials=2)
    assert stored_trials(tuned_cpu, larger)[1].config == next(
        s.trial.config for s in standings if s.trial.backend == "tvm"
    )


def test_later_workloads_are_prepared_while_a_gpu_is_waited_for(db, monkeypatch):
    """A CPU's measurer does no chores, so here they come before each race."""
    race, derived, chores, racing, calls = Measurer.race, features.derived, [], [], []

    def race_after(self, *arguments):
        racing.append(True)
        while chores[0]():
            pass
        racing.pop()
        return race(self, *arguments)

    def counted(candidate, workload, device):
        calls.append((workload, bool(racing)))
        if workload == broken:
            raise RuntimeError("no features")
        return derived(candidate, workload, device)

    first, second, broken = (TUNED.resized({"m": m}) for m in (64, 65, 66))
    monkeypatch.setattr("tuner.search.sweep._MOST_OPEN", 1)
    monkeypatch.setattr(Measurer, "meanwhile", lambda _, chore: nullcontext(chores.append(chore)))
    monkeypatch.setattr(Measurer, "race", race_after)
    monkeypatch.setattr(features, "derived", counted)
    assert run(db, [first, second, broken], trials=2) == [Result.TUNED] * 2 + [Result.FAILED]
    assert (first, True) not in calls
    ours = candidates_of(templates_of("gemm", ["tvm"]), second, find_device("cpu"))
    assert calls.count((second, True)) == len(ours)
    assert (second, False) not in calls
    assert [ahead for workload, ahead in calls if workload == broken] == [True, False]


def test_a_search_space_in_pieces_equals_one_made_at_once():
    whole, pieces = (SearchSpace(templates_of("gemm"), TUNED, find_device("cpu")) for _ in range(2))
    assert sum(iter(pieces.advance, False)) > 1
    assert pieces.table.rows == whole.table.rows
    for ours, theirs in zip(
        *((s.table.knobs, s.table.derived) for s in (pieces, whole)), strict=True
    ):
        assert ours.names == theirs.names
        np.testing.assert_array_equal(ours.values, theirs.values)


@pytest.mark.slow
def test_a_time_budget_ends_the_search_with_a_confirmed_winner(db):
    assert run(db, [TUNED], trials=100_000, time_budget_s=15) == [Result.TUNED]
    assert 1 <= len(stored_trials(db, TUNED)) < 500  # the space is larger
    assert stored_winner(db, TUNED).standings


def test_workloads_beyond_the_budget_are_left_for_the_next_run(db):
    outcomes = search(
        [TUNED], find_device("cpu"), db, Settings(time_budget_s=1), started=time.monotonic() - 2
    )
    assert [outcome.result for outcome in outcomes] == [Result.OUT_OF_TIME]
    assert stored_trials(db, TUNED) == []


def test_too_big_is_skipped_with_the_bytes_needed(db, target):
    huge = GEMM.workload((10**6, 10**6, 10**6), "fp32")
    settings = Settings(trials=2)
    skipped, tuned = search([huge, TUNED], find_device(target), db, settings)
    assert (skipped.result, tuned.result) == (Result.SKIPPED, Result.TUNED)
    assert "needs 36,000,000,000,000 bytes" in skipped.detail
    assert stored_trials(db, huge, target) == []


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 90), ("90s", 90), ("1.5M", 90), (" 2 minutes ", 120), ("1h30m", 5400), ("500ms", 0.5)],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "0", "-5s", "soon", "5 days", "nan", "1e9", "1.2.3s"])
def test_bad_durations(text):
    with pytest.raises(ValueError, match="such as 90s"):
        parse_duration(text)
