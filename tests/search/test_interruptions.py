"""Searches as real processes, stopped, starved and run side by side."""

import signal
import uuid

import pytest

from tests.helpers import (
    GEMM,
    cli_json,
    execute,
    finish,
    processes_with,
    start,
    stored_trials,
    wait_until,
    with_mounts,
)

pytestmark = pytest.mark.slow

WORKLOAD = GEMM.workload((48, 64, 96), "fp32")
SEARCH = ("search", "--target", "cpu", "-op", "gemm", "--shape", "48x64x96")


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_killed_search_keeps_its_trials_leaves_no_process_and_resumes(
    run_json, db, number, status
):
    mark, command = uuid.uuid4().hex, (*SEARCH, "--trials", "14")
    # A shell's background job ignores SIGINT, and its children would too.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    (temporary := db.with_name("temporary")).mkdir()
    process = start("-m", "tuner", *command, env={"TEST_MARK": mark, "TMPDIR": temporary})
    signal.signal(signal.SIGINT, before)
    wait_until(lambda: len(stored_trials(db, WORKLOAD)) >= 3)
    assert len(processes_with("environ", mark)) >= 3
    process.send_signal(number)
    done = finish(process, status)
    wait_until(lambda: not processes_with("environ", mark), seconds=10)
    assert "Traceback" not in done.stderr
    assert list(temporary.glob("tuner-*")) == []

    kept = stored_trials(db, WORKLOAD)
    assert 3 <= len(kept) < 14
    (row,) = run_json(*command)
    trials = stored_trials(db, WORKLOAD)
    assert trials[: len(kept)] == kept
    assert {trial.status for trial in trials} == {"ok"}
    assert row["trials"] == len({str(trial.config) for trial in trials}) == 14


def test_a_search_stopped_before_its_confirmation_only_confirms(run_json, tuned_cpu):
    for table in ("winners", "standings", "confirmations"):
        execute(tuned_cpu, f"DELETE FROM {table}")
    (row,) = run_json(*SEARCH[:-1], "64x128x256", "--trials", "4")
    assert row["trials"] == 4
    assert row["generated_us"] > 0


def test_a_full_disk_stops_the_search_and_loses_nothing(tmp_path):
    disk, search = tmp_path / "disk", " ".join(SEARCH)
    disk.mkdir()
    done = with_mounts(
        f"""
        mount -t tmpfs -o size=256k none {disk}
        export TUNER_DB={disk}
        tuner {search} --trials 16 || echo "status $?"
        cp {disk}/tuner.db {tmp_path}/full.db
        mount -o remount,size=8m {disk}
        tuner {search} --trials 16 > /dev/null
        cp {disk}/tuner.db {tmp_path}/resumed.db
        """
    )
    assert done.stdout == "status 1\n"
    assert "free some space" in done.stderr
    assert "Traceback" not in done.stderr
    kept, trials = (
        stored_trials(tmp_path / f"{name}.db", WORKLOAD) for name in ("full", "resumed")
    )
    assert 0 < len(kept) < 16 == len(trials)
    assert trials[: len(kept)] == kept
    assert {trial.status for trial in trials} == {"ok"}


def test_eight_searches_of_one_workload(run, db):
    commands = [(*SEARCH, "--trials", "3", "--jobs", "1", "--seed", seed) for seed in range(8)]
    for process in [start("-m", "tuner", *command) for command in commands]:
        assert "locked" not in finish(process).stderr
    trials = stored_trials(db, WORKLOAD)
    assert {trial.status for trial in trials} == {"ok"}
    assert cli_json("db", "best")[0]["trials"] == len(trials) >= 3
    assert execute(db, "PRAGMA integrity_check") == [("ok",)]
    assert "already tuned" in run(*commands[0]).err
