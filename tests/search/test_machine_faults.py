"""A fault of the machine is named as such, and costs no config and no winner."""

import os
import shutil
import time
from contextlib import ExitStack

import pytest
import torch

from tests.helpers import GEMM, execute, place_vendor, start, stored_trials, stored_winner
from tests.search.faulty import Faulty
from tuner.measure import timing
from tuner.measure.operands import Operands
from tuner.schedules import TEMPLATES
from tuner.schedules.device import cpu_device
from tuner.schedules.toolchain import checks, nvrtc
from tuner.schedules.toolchain.errors import MachineError, ToolchainError
from tuner.search.session import start_workers
from tuner.workers.contention import Waits

WORKLOAD = GEMM.workload((64, 128, 256), "fp32")
ONE = ("--shape", "64x128x256", "--dtype", "fp32")
SEARCH = ("search", "--target", "cpu", "-op", "gemm", *ONE, "--trials", 4)


@pytest.mark.parametrize("compiler", ["gcc --sysroot=/nonexistent", "true"])
def test_a_broken_c_compiler_is_named_and_stores_nothing(run, run_json, db, monkeypatch, compiler):
    monkeypatch.setenv("CC", compiler)
    assert "cannot build a library" in run(*SEARCH, status=2).err
    assert stored_trials(db, WORKLOAD) == []
    (row,) = (row for row in run_json("doctor", status=1) if row["check"] == "C compiler")
    assert (row["status"], "set CC" in row["fix"]) == ("missing", True)


@pytest.mark.parametrize("breaks_late", [False, True])
def test_verifying_with_a_broken_compiler_keeps_the_winner(
    run, tuned_cpu, tmp_path, monkeypatch, breaks_late
):
    """The late one passes the check of the toolchain, and fails on a kernel's objects."""
    late = tmp_path / "cc"
    late.write_text('#!/bin/sh\ncase "$*" in *kernel.so*) exit 1;; esac\nexec cc "$@"\n')
    late.chmod(0o755)
    monkeypatch.setenv("CC", str(late) if breaks_late else "gcc --sysroot=/nonexistent")
    monkeypatch.setattr("tuner.search.session.start_workers", start_workers)
    shutil.rmtree(tuned_cpu.with_name("tuner.db.kernels"))
    place_vendor(tuned_cpu, first=False)
    before = tuned_cpu.read_bytes()
    said = run("db", "verify", *ONE, "--jobs", 1, status=1 if breaks_late else 2).err
    assert ("this machine could not compile" if breaks_late else "C compiler") in said
    assert tuned_cpu.read_bytes() == before


def test_broken_cuda_headers_are_the_machines_fault(tmp_path, monkeypatch):
    checks.check_nvrtc("sm_90")
    monkeypatch.setattr(nvrtc, "include_folders", lambda: (tmp_path,))
    with pytest.raises(ToolchainError, match="nothing compiles for sm_90"):
        checks.check_nvrtc("sm_90")


@pytest.mark.parametrize("fault", ["starved", "killed"])
def test_memory_that_runs_out_leaves_the_workload_open(run, db, monkeypatch, fault):
    monkeypatch.setitem(TEMPLATES, Faulty.name, Faulty(fault))
    for _ in range(2):
        assert "this machine could not" in run(*SEARCH, "--backend", "faulty", status=1).err
    assert stored_trials(db, WORKLOAD) == []


@pytest.mark.gpu
def test_a_kernel_is_blamed_for_memory_only_if_nobody_else_holds_any(run, db, monkeypatch):
    monkeypatch.setitem(TEMPLATES, Faulty.name, Faulty("greedy"))
    search = ("search", "-op", "gemm", *ONE, "--backend", "faulty")
    held = torch.empty(torch.cuda.mem_get_info()[1] // 4, dtype=torch.uint8, device="cuda")
    assert "other programs hold" in run(*search, status=1).err
    assert stored_trials(db, WORKLOAD, "cuda") == []
    del held
    torch.cuda.empty_cache()
    run(*search, status=1)
    (trial,) = stored_trials(db, WORKLOAD, "cuda")
    assert "more memory than the GPU has" in trial.error


@pytest.mark.parametrize(
    ("status", "error"),
    [
        ("compile_error", "/usr/bin/gcc failed: cannot find crti.o"),
        ("compile_error", "InternalError: something that nobody foresaw"),
        ("run_error", "OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"),
    ],
)
def test_stored_faults_of_the_machine_are_tried_again(run_json, tuned_cpu, status, error):
    execute(
        tuned_cpu,
        "DELETE FROM standings WHERE trial IN (SELECT id FROM trials WHERE backend = 'tvm')",
    )
    execute(
        tuned_cpu,
        "UPDATE trials SET status = ?, error = ?, latency_us = NULL WHERE backend = 'tvm'",
        *(status, error),
    )
    assert run_json(*SEARCH)[0]["generated_us"] > 0


@pytest.mark.parametrize("command", [SEARCH, ("db", "verify", *ONE)])
def test_a_winner_that_a_broken_compiler_dropped_comes_back(run, tuned_cpu, monkeypatch, command):
    """The records are those that the first release's `db verify` left."""
    monkeypatch.setattr("tuner.database.verifying._DRIFT", {"cpu": 1e6})
    place_vendor(tuned_cpu, first=False)
    later, error = "2999-01-01T00:00:00.000000+00:00", "at gemm: /bin/gcc failed: no crti.o"
    for statement in (
        "UPDATE confirmations SET supersedes = NULL",
        "INSERT INTO trials SELECT NULL, 'x' || uid, device, workload, provenance, backend,"
        f" template, config, 'compile_error', NULL, '{error}', NULL, kernel, '{later}'"
        " FROM trials WHERE backend = 'tvm'",
        "INSERT INTO confirmations SELECT id + 100, 'x' || uid, device, workload, versions,"
        f" '{later}', 0, NULL, 0 FROM confirmations",
        "INSERT INTO standings SELECT confirmation + 100, 0, trial, latency_us, noise"
        " FROM standings WHERE rank = 99",
        "UPDATE winners SET confirmation = confirmation + 100",
    ):
        execute(tuned_cpu, statement)
    assert [s.trial.backend for s in stored_winner(tuned_cpu, WORKLOAD).standings] == ["torch"]
    run(*command)
    assert "tvm" in [s.trial.backend for s in stored_winner(tuned_cpu, WORKLOAD).standings]


def scripted_timer(monkeypatch, losses):
    """A timer whose samples lose these seconds to other work, and the calls that it has made."""
    losses, calls = iter(losses), []
    monkeypatch.setattr(Waits, "lost_since", lambda *_: next(losses))
    monkeypatch.setattr(timing, "_CPU_SAMPLE_S", 0)
    data = Operands(GEMM.workload((8, 8, 8), "fp32"), cpu_device(1), seed=0)
    return timing.ClockTimer(calls.append, data), calls


def test_a_disturbed_sample_is_taken_again(monkeypatch):
    timer, calls = scripted_timer(monkeypatch, [9, 9, 0])
    assert timer.sample()() > 0 and len(calls) == 3


@pytest.mark.skipif(not any(Waits.of()), reason="this kernel does not count waits for a core")
@pytest.mark.parametrize("threads", [1, 2])
def test_a_machine_that_stays_busy_gives_the_true_time_or_none(monkeypatch, threads):
    """Three processes spin on the one core that the samples, of 50 ms, are taken on."""
    monkeypatch.setattr(timing, "_BUSY_S", 0)
    monkeypatch.setattr(timing, "_CPU_SAMPLE_S", 0.05)
    cores = os.sched_getaffinity(0)
    if threads > len(cores):
        pytest.skip("needs a core for each thread")
    data = Operands(GEMM.workload((8, 8, 8), "fp32"), cpu_device(threads), seed=0)

    def a_millisecond_of_work(tensors):
        os.sched_setaffinity(0, {min(cores)})
        end = time.thread_time() + 0.001
        while time.thread_time() < end:
            pass

    with ExitStack() as stack:
        stack.callback(os.sched_setaffinity, 0, cores)
        for _ in range(3):
            spinner = stack.enter_context(
                start("-c", "print(flush=True)\nfor _ in range(10**9): pass")
            )
            stack.callback(spinner.kill)
            os.sched_setaffinity(spinner.pid, {min(cores)})
            spinner.stdout.readline()
        sample = timing.ClockTimer(a_millisecond_of_work, data).sample
        if threads == 1:
            assert 900 < sample()() < 2000
        else:
            with pytest.raises(MachineError, match="this machine is busy"):
                sample()
