"""What one workload's trials do for another's, in real searches."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from tests.helpers import GEMM, execute, stored_trials, stored_winner
from tests.search.faulty import Sluggish, SluggishConfig
from tuner.candidates import Candidate
from tuner.schedules import TEMPLATES
from tuner.schedules.device import find_device
from tuner.schedules.toolchain.errors import CompileError
from tuner.search.model.transfer import TransferData
from tuner.search.outcomes import Outcome, Result, summary
from tuner.search.settings import Settings
from tuner.search.sweep import search
from tuner.search_db import Database
from tuner.speedups import Comparison
from tuner.workers.compiler import CompilePool

TUNED = GEMM.workload((64, 128, 256), "fp32")
*KNOWN, NEW = (GEMM.workload((1, n, 512), "fp16") for n in (512, 576, 640, 704))


def results(db, workloads, **settings):
    return [o.result for o in search(workloads, find_device("cpu"), db, Settings(**settings))]


def test_with_tuned_neighbours_a_default_search_stops_early_and_stays_stopped(db):
    results(db, KNOWN, trials=6)
    assert results(db, [NEW]) == [Result.TUNED]
    count = len(stored_trials(db, NEW))
    assert 6 <= count < 28
    winner = stored_winner(db, NEW)
    assert winner.settled
    assert len(winner.standings) == len(winner.leaders)
    assert results(db, [NEW]) == [Result.UNCHANGED]
    results(db, [NEW], trials=count + 1)
    assert len(stored_trials(db, NEW)) == count + 1


def test_a_vendor_far_behind_gets_every_config_that_was_good_nearby(db, monkeypatch):
    monkeypatch.setitem(TEMPLATES, Sluggish.name, Sluggish())
    backends = frozenset(["tvm", "sluggish"])
    results(db, KNOWN, trials=4, backends=backends)
    assert results(db, [NEW], backends=backends) == [Result.TUNED]
    theirs = [sum(t.backend == "sluggish" for t in stored_trials(db, w)) for w in (KNOWN[0], NEW)]
    assert theirs == [2, 2]
    assert [s.trial.backend for s in stored_winner(db, NEW).leaders][-1] == "sluggish"


def test_a_vendors_config_is_judged_only_where_it_met_another():
    """One that is best at many rows is then tried alone at fewer, which says nothing of it."""
    device = find_device("cpu")
    transfer = TransferData(device)
    few, many = (Candidate(Sluggish(), SluggishConfig(algorithm)) for algorithm in (0, 1))
    races = {16: [(few, 1), (many, 9)], 96: [(many, 9)], 1024: [(few, 20), (many, 10)]}
    for m, trials in races.items():
        transfer.add_trials(device, TUNED.resized({"m": m}), trials)
        transfer.add_winner(device, TUNED.resized({"m": m}), [])
    assert transfer.worthwhile(TUNED, [many, few]) == ([few], [])
    assert transfer.worthwhile(TUNED.resized({"m": 384}), [few, many]) == ([many], [])
    assert transfer.worthwhile(TUNED.resized({"m": 128}), [few, many]) == ([], [few, many])


def test_a_search_that_stops_early_overtakes_long_ones_that_wait_for_compilers(db, monkeypatch):
    results(db, KNOWN, trials=2)
    first, second = (TUNED.resized({"m": m}) for m in (64, 65))
    build, overtaken, opened = CompilePool.build, threading.Event(), {}

    def stall():
        overtaken.wait(20)
        raise CompileError("it took too long")

    def stalling(self, candidate, workload, device):
        if candidate.generated and workload != NEW:
            return threads.submit(stall)
        return build(self, candidate, workload, device)

    def report(progress):
        opened[progress.workload] = None
        if progress.workload == NEW:
            overtaken.set()

    monkeypatch.setattr(CompilePool, "build", stalling)
    monkeypatch.setattr("tuner.search.budget.GENERATED_TRIALS", 2)
    with ThreadPoolExecutor() as threads:
        outcomes = search([first, second, NEW], find_device("cpu"), db, Settings(jobs=1), report)
    assert list(opened) == [first, NEW, second]
    assert [o.result for o in outcomes] == [Result.FAILED, Result.FAILED, Result.TUNED]


def test_another_devices_winner_is_tried_first_but_never_served(tuned_cpu):
    standings = stored_winner(tuned_cpu, TUNED).standings
    execute(tuned_cpu, "UPDATE devices SET name = 'another CPU'")
    with Database(tuned_cpu) as database:
        assert database.winners(**find_device("cpu").to_json()) == []
    assert results(tuned_cpu, [TUNED], trials=1, backends=frozenset(["tvm"])) == [Result.TUNED]
    (trial,) = stored_trials(tuned_cpu, TUNED)
    assert trial.config == next(s.trial.config for s in standings if s.trial.backend == "tvm")


def test_records_that_make_no_sense_teach_nothing(tuned_cpu):
    execute(tuned_cpu, """UPDATE workloads SET options = '{"colour":1}' WHERE id = 1""")
    execute(tuned_cpu, """UPDATE workloads SET shape = '{"m":0,"n":"x"}' WHERE id = 2""")
    execute(tuned_cpu, "UPDATE trials SET latency_us = -latency_us WHERE workload = 3")
    execute(tuned_cpu, """UPDATE trials SET config = '{"rows":"many"}' WHERE workload = 4""")
    assert results(tuned_cpu, [TUNED.resized({"m": 96})], trials=2) == [Result.TUNED]


def test_the_summary_names_what_went_wrong_and_the_speed_up():
    tuned = Outcome(TUNED, Result.TUNED, comparison=Comparison(1, "cuBLASLt", 2, 2, True))
    skipped = Outcome(TUNED.resized({"m": 9}), Result.SKIPPED, "needs 9 bytes")
    slower = replace(tuned, comparison=Comparison(1, "torch", 0.72, 0.72))
    assert summary([tuned, skipped, slower], 61.2) == [
        "gemm 9x128x256 fp32: skipped: needs 9 bytes",
        "gemm: generated over cuBLASLt or torch, geometric mean 1.200x, lowest 0.720x,"
        " 1 of 2 slower, 1 faster in CUDA graphs only",
        "2 tuned, 1 skipped in 61 s",
    ]
