"""`tuner db build`, `verify` and `prune`, on real kernels."""

import math

import pytest
import torch

import tuner
from tests.helpers import GEMM, assert_linear, execute, operands, stored_trials, stored_winner
from tests.records import store_race
from tuner.database import verifying
from tuner.runtime.misses import flush_misses
from tuner.schedules.device import find_device
from tuner.search.outcomes import Result
from tuner.search.settings import Settings
from tuner.search.sweep import search
from tuner.search_db import KernelStore

WORKLOAD = GEMM.workload((64, 128, 256), "fp32")
ONE = ("--shape", "64x128x256", "--dtype", "fp32")


def assert_served():
    inputs = operands(64, 128, 256, torch.float32, "cpu")
    assert_linear(tuner.gemm(*inputs), *inputs)


def scale_times(db, factor):
    execute(db, "UPDATE standings SET latency_us = latency_us * ?", factor)


@pytest.fixture
def any_speed(monkeypatch):
    """So that no neighbour's load looks like a change of speed."""
    monkeypatch.setattr(verifying, "_DISTURBED", math.inf)
    monkeypatch.setattr(verifying, "_DRIFT", dict.fromkeys(("cpu", "cuda"), math.inf))


@pytest.mark.usefixtures("any_speed")
def test_imported_winners_are_built_once(run, tuned_cpu, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNER_DB", str(tmp_path / "other.db"))
    store_race(tuned_cpu, WORKLOAD, 5, 6)
    run("db", "import", tuned_cpu)
    said = run("db", "build", *ONE).err
    assert "H100 80GB HBM3 is not here" in said and ", 0 there already" in said
    monkeypatch.setenv("CC", "no-such-compiler")
    assert "\n0 kernels built" in run("db", "build", *ONE).err
    assert_served()
    assert ": ok\n" in run("db", "verify", *ONE).err
    assert "no-such-compiler" in run("db", "build", status=2).err


@pytest.mark.usefixtures("any_speed")
def test_sound_winners_pass_and_nothing_is_written(run_json, tuned, target):
    before = tuned.read_bytes()
    (row,) = run_json("db", "verify", *ONE, "--target", target)
    assert row["status"] == "ok" and row["latency_us"] > 0
    assert tuned.read_bytes() == before


def test_a_regression_fails_and_keeps_its_baseline(run_json, tuned_cpu):
    scale_times(tuned_cpu, 0.001)
    before = stored_winner(tuned_cpu, WORKLOAD)
    assert run_json("db", "verify", *ONE, status=1)[0]["status"] == "regressed"
    assert stored_winner(tuned_cpu, WORKLOAD) == before


def test_times_from_a_busy_machine_are_all_taken_again(run_json, tuned_cpu):
    scale_times(tuned_cpu, 1e6)
    execute(tuned_cpu, "UPDATE trials SET latency_us = latency_us * 1e6")
    before = stored_trials(tuned_cpu, WORKLOAD)
    (row,) = run_json("db", "verify", *ONE)
    assert (row["status"], "over twice" in row["detail"]) == ("renewed", True)
    assert run_json("db", "best", *ONE)[0]["latency_us"] < row["stored_us"] / 100
    added = [trial for trial in stored_trials(tuned_cpu, WORKLOAD) if trial not in before]
    assert sorted(str(t.config) for t in added) == sorted(str(t.config) for t in before)


def test_a_wrong_kernel_fails_and_is_served_no_more(run_json, tuned_cpu):
    def ours(workload):
        return [s.trial for s in stored_winner(tuned_cpu, workload).standings if s.trial.kernel]

    store, bad = KernelStore(tuned_cpu), ours(WORKLOAD)[0]
    store.add(bad.kernel, store.read(ours(GEMM.workload((64, 128, 256), "bf16"))[0].kernel))
    assert run_json("db", "verify", *ONE, status=1)[0]["status"] == "wrong"
    assert bad.kernel not in [trial.kernel for trial in ours(WORKLOAD)]


@pytest.mark.usefixtures("any_speed")
def test_stale_winners_are_renewed_and_their_past_is_pruned(run, run_json, tuned_cpu, monkeypatch):
    monkeypatch.setenv("TUNER_ON_MISS", "ignore")
    tuner.silu(torch.ones(9))
    flush_misses()
    execute(tuned_cpu, "UPDATE provenances SET versions = replace(versions, '0.27', '0.26')")
    assert run_json("db", "verify", *ONE)[0]["status"] == "renewed"
    assert not run_json("db", "best", *ONE)[0]["stale"]

    def winners():
        return [row | {"trials": 0} for row in run_json("db", "best")]

    stray, before = KernelStore(tuned_cpu).add("a" * 32, b"unused"), winners()
    counted = run_json("db", "prune", "--dry-run")
    assert stray.exists()
    assert run_json("db", "prune") == counted
    trials, races, kernels, misses = (row["count"] for row in counted)
    assert (trials >= 3, races, kernels >= 1, misses) == (True, 1, True, 0)
    assert {row["count"] for row in run_json("db", "prune")} == {0}
    assert winners() == before and not stray.exists()
    assert len(run_json("db", "misses")) == 1
    assert execute(tuned_cpu, "PRAGMA foreign_key_check") == []
    monkeypatch.setenv("TUNER_ON_MISS", "error")
    monkeypatch.setenv("CC", "no-such-compiler")
    assert_served()


def test_pruning_spares_a_plugin_that_is_not_loaded(run_json, tuned_cpu):
    execute(tuned_cpu, "UPDATE trials SET template = 'cpu.mine' WHERE backend = 'tvm'")
    before = stored_trials(tuned_cpu, WORKLOAD)
    assert run_json("db", "prune")[0]["count"] == 0
    assert stored_trials(tuned_cpu, WORKLOAD) == before


def test_pruning_spares_trials_that_only_this_machines_packages_make_stale(run_json, db):
    for ours_us in (15, 14):
        store_race(db, WORKLOAD, ours_us, 16)
    execute(db, "UPDATE provenances SET versions = replace(versions, '0.27', '0.26')")
    assert [row["count"] for row in run_json("db", "prune")][:2] == [0, 1]
    execute(db, "UPDATE provenances SET source = 'edited'")
    assert run_json("db", "prune")[0]["count"] == 4


def test_pruning_after_every_trial_of_a_search_costs_it_nothing(run, db):
    said = []

    def prune(progress):
        said.append(run("db", "prune").err)

    (outcome,) = search([WORKLOAD], find_device("cpu"), db, Settings(trials=4), prune)
    assert outcome.result == Result.TUNED and all("they all stay" in each for each in said)
    trials = stored_trials(db, WORKLOAD)
    assert [trial.status for trial in trials] == ["ok"] * 4
    assert all(KernelStore(db).find(trial.kernel) for trial in trials if trial.kernel)
    partial = db.with_name("tuner.db.kernels") / f"{'a' * 32}.1234.partial"  # as a kill leaves
    partial.touch()
    assert run("db", "prune").err == "" and not partial.exists()


@pytest.mark.parametrize("command", ["build", "verify", "prune"])
def test_a_missing_database_is_named_and_not_made(run, db, command):
    assert str(db) in run("db", command, status=2).err
    assert not db.exists()
