"""Misses that run a borrowed config."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import tuner
from tests.helpers import (
    A100,
    GEMM,
    H100,
    H200,
    TARGETS,
    assert_linear,
    execute,
    operands,
    processes_with,
    script,
    wait_until,
)
from tests.records import store_race
from tests.search.faulty import Faulty, FaultyConfig
from tuner.candidates import Candidate
from tuner.runtime.borrowing import lender
from tuner.runtime.borrowing.loans import Loan, Loans
from tuner.runtime.borrowing.rules import may_borrow
from tuner.runtime.lookup import Lookup
from tuner.runtime.misses import flush_misses
from tuner.schedules.device import find_device
from tuner.search.picks import picks_from
from tuner.search_db import Database

FAR = (300, 128, 256)  # from the 64 rows that are tuned


@pytest.fixture(autouse=True)
def _borrowing(monkeypatch):
    monkeypatch.delenv("TUNER_BORROW")


@pytest.fixture
def lending(searched, db, monkeypatch):
    """A tuned database, and generated kernels only, so that no race decides what is served."""

    def fill(target="cpu"):
        shutil.copytree(searched(target), db.parent, dirs_exist_ok=True)
        monkeypatch.setenv("TUNER_BACKENDS", "tvm")
        return Loans(db, find_device(target))

    return fill


def refuse_new_loans(monkeypatch):
    monkeypatch.setattr(lender.LENDER, "lend", lambda *_: pytest.fail("it borrowed"))


@pytest.mark.parametrize("target", TARGETS)
def test_a_miss_borrows_once_and_is_still_a_miss(lending, target, db, run, run_json, monkeypatch):
    lending(target)
    asked = f"explain --target {target} -op gemm --shape 300x128x256 --dtype bf16".split()
    assert "will try to borrow" in run_json(*asked)[0]["why"]
    stored = [execute(db, f"SELECT * FROM {table}") for table in ("trials", "winners")]
    with pytest.warns(tuner.MissWarning, match="a borrowed config; run `tuner search") as caught:
        for m in (300, 300, 333, 151):
            inputs = operands(m, *FAR[1:], torch.bfloat16, target)
            assert_linear(tuner.gemm(*inputs), *inputs)
            refuse_new_loans(monkeypatch)
    assert [warning.filename for warning in caught] == [__file__]

    kernel, (row,) = tuner.load("gemm", FAR, "bf16", device=target), run_json(*asked)
    assert (kernel.backend, kernel.latency_us) == ("tvm", None)
    assert (row["borrowed"], row["template"], row["config"]) == (
        True,
        kernel.template,
        kernel.config,
    )
    assert [name for name in row if row[name] and name.endswith("_us")] in (
        [],
        ["memory_us", "compute_us"],
    )
    assert "is borrowed from" in " ".join(run(*asked).out.split())

    flush_misses()
    missed = run_json("search", "--misses", "--dry-run", "--target", target)
    assert 300 in {own["shape"]["m"] for own in missed}
    with Database(db) as database:
        assert {w["shape"]["m"]: n for _, w, n in database.misses()} == {300: 3, 333: 1, 151: 1}
    assert [execute(db, f"SELECT * FROM {table}") for table in ("trials", "winners")] == stored

    run("search", *asked[1:], "--trials", 1)
    assert not run_json(*asked)[0]["borrowed"]
    assert tuner.load("gemm", FAR, "bf16", device=target).latency_us > 0


@pytest.mark.slow
def test_a_server_borrows_by_default_and_holds_no_compiler(lending, tmp_path):
    loans, mark = lending(), {"BORROWER": tmp_path}
    code = f"""
        import sys, tuner
        print(tuner.load("gemm", {FAR}, "fp32", device="cpu").backend)
        print({{"tvm", "xgboost"}} & sys.modules.keys())
        """
    first = script(code, env=mark)
    assert first.stdout == "tvm\nset()\n" and "borrowing a config" in first.stderr
    wait_until(lambda: not processes_with("environ", f"BORROWER={tmp_path}"))
    later = script(code)
    assert later.stdout == first.stdout and "borrowing a config" not in later.stderr

    loan = loans.find(GEMM.workload(FAR, "fp32"))
    loan.library.write_bytes(loan.library.read_bytes()[:-1])
    assert loans.find(GEMM.workload(FAR, "fp32")) is None


@pytest.mark.filterwarnings("ignore::tuner.MissWarning")
def test_a_config_serves_only_if_it_beat_torch(lending, run_json, monkeypatch):
    loans, workload = lending(), GEMM.workload(FAR, "fp32")
    tuner.load("gemm", FAR, "fp32", device="cpu")
    monkeypatch.delenv("TUNER_BACKENDS")
    refuse_new_loans(monkeypatch)
    for beats_torch, backend in ((True, "tvm"), (False, "torch")):
        loans.add(replace(loans.find(workload), beats_torch=beats_torch))
        (row,) = run_json("explain", "--target", "cpu", "--shape", "300x128x256", "--dtype", "fp32")
        assert (row["backend"], row["borrowed"]) == (backend, beats_torch)
        assert tuner.load("gemm", FAR, "fp32", device="cpu").backend == backend


@pytest.mark.filterwarnings("ignore::tuner.MissWarning")
def test_other_threads_go_on_while_one_borrows(lending, monkeypatch):
    lending()
    asked, served = threading.Event(), threading.Event()

    def lend(loans, workload, index):
        asked.set()
        assert served.wait(30)
        return Loan(workload)

    monkeypatch.setattr(lender.LENDER, "lend", lend)
    far, tuned = (operands(m, *FAR[1:], torch.float32, "cpu") for m in (300, 65))
    with ThreadPoolExecutor(1) as pool:
        missing = pool.submit(tuner.gemm, *far)
        assert asked.wait(30)
        assert_linear(tuner.gemm(*tuned), *tuned)
        served.set()
        assert_linear(missing.result(), *far)


def test_an_interrupted_borrowing_condemns_no_config(lending):
    loans = lending()
    done = script(
        f"""
        import os, signal, threading, tuner
        from tests.helpers import processes_with, wait_until

        def interrupt():
            compilers = "TMPDIR=" + os.environ["TMPDIR"] + "/tuner-"
            wait_until(lambda: processes_with("environ", compilers))
            os.kill(os.getpid(), signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=interrupt).start()
        try:
            tuner.load("gemm", {FAR}, "fp16", device="cpu")
        except KeyboardInterrupt:
            print(tuner.load("gemm", {FAR}, "fp16", device="cpu").backend)
        """,
        env={"TMPDIR": loans.database.parent, "XDG_CACHE_HOME": loans.database.parent},
    )
    assert done.stdout == "tvm\n" and "is not borrowed" not in done.stderr


def test_a_cache_that_cannot_be_written_is_named_before_any_work(lending, db, monkeypatch):
    lending()
    monkeypatch.setenv("XDG_CACHE_HOME", str(db))  # a file
    monkeypatch.setenv("TUNER_CACHE", str(db.parent / "kernels"))
    with pytest.raises(OSError, match="XDG_CACHE_HOME chooses another place"):
        lender.LENDER.lend(Loans(db, find_device("cpu")), GEMM.workload(FAR, "fp32"), 0)
    assert not (db.parent / "kernels").exists()


def wrong_picks(database, workload, device):
    faults = ("one_element", "past_the_end", "crashes")
    return {Candidate(Faulty(), FaultyConfig(fault)): "a test" for fault in faults}


def test_a_config_that_fails_its_check_never_serves(lending, monkeypatch):
    loans = lending()
    monkeypatch.setattr(lender, "_pick", wrong_picks)
    inputs = operands(*FAR, torch.float32, "cpu")
    with pytest.warns(tuner.MissWarning, match="runs on torch"):
        assert_linear(tuner.gemm(*inputs), *inputs)
    assert loans.find(GEMM.workload(FAR, "fp32")) == Loan(GEMM.workload(FAR, "fp32"))


def test_a_machine_that_cannot_compile_runs_torch_and_says_so_once(lending):
    lending()
    done = script(
        """
        import torch, tuner
        for m in (1000, 1001):
            print(tuner.gemm(torch.ones(m, 8), torch.ones(8, 8)).sum().item() / m)
        """,
        env={"CC": "/no/such/compiler"},
    )
    assert done.stdout == "64.0\n64.0\n"
    assert done.stderr.count("could not borrow") == 1 and "runs on torch" in done.stderr


@pytest.mark.parametrize(
    ("name", "value"),
    [("BORROW", "0"), ("BORROW", " Off "), ("ON_MISS", "error"), ("BACKENDS", "torch")],
)
def test_settings_that_keep_a_miss_from_borrowing(db, monkeypatch, name, value):
    store_race(db, GEMM.workload((64, 128, 256), "bf16"), 1, 2)
    asked = Lookup(db), GEMM.workload(FAR, "bf16"), H100
    assert may_borrow(*asked)
    monkeypatch.setenv(f"TUNER_{name}", value)
    assert not may_borrow(*asked)


def test_a_mistyped_switch_is_named(monkeypatch):
    monkeypatch.setenv("TUNER_BORROW", "never")
    with pytest.raises(ValueError, match="TUNER_BORROW is 'never'; it must be true or false"):
        tuner.gemm(torch.ones(2, 3), torch.ones(4, 3))


def test_only_a_known_operator_and_architecture_lend(db):
    store_race(db, GEMM.workload((64, 128, 256), "bf16"), 1, 2)
    lookup, far = Lookup(db), GEMM.workload(FAR, "bf16")
    assert [may_borrow(lookup, far, device) for device in (H200, A100)] == [True, False]
    assert not may_borrow(lookup, tuner.ops.get_operator("softmax").workload((8, 8), "bf16"), H100)
    assert not may_borrow(lookup, GEMM.workload((32768,) * 3, "bf16"), H100)


def test_a_bundle_borrows_nothing(lending, run, tmp_path, monkeypatch):
    lending()
    run("bundle", tmp_path / "bundle")
    monkeypatch.setenv("TUNER_DB", str(tmp_path / "bundle"))
    refuse_new_loans(monkeypatch)
    with pytest.warns(tuner.MissWarning, match="runs on torch"):
        assert tuner.load("gemm", FAR, "fp32", device="cpu").backend == "torch"


@pytest.mark.parametrize(("name", "lender"), [("H100 PCIe", "H100 80GB HBM3"), ("H200", "H200")])
def test_a_card_borrows_from_its_own_table_or_else_a_like_cards(db, monkeypatch, name, lender):
    monkeypatch.delenv("TUNER_TABLES")
    workload, card = GEMM.workload((512, 4096, 65536), "bf16"), replace(H100, name=f"NVIDIA {name}")
    assert Lookup(db).serving(workload, card) is None and may_borrow(Lookup(db), workload, card)
    (first, origin), *others = picks_from(db, workload, card).items()
    assert origin.endswith(f"on NVIDIA {lender}")
    assert [origin for _, origin in others] == ["the cost model"] * 2
    assert all(pick.accepts(workload, card) for pick in (first, *dict(others)))
