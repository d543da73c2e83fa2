import torch

import tuner
from tests.helpers import GEMM, H100
from tuner.runtime.misses import flush_misses, search_misses_command
from tuner.search_db import Database, bundles

MISSES = ("search", "--misses", "--target", "cpu")


def test_misses_are_tuned_costliest_first_and_then_forgotten(run, run_json, db, monkeypatch):
    counts, w = db.with_name("misses.db"), torch.ones(16, 32)
    monkeypatch.setenv("TUNER_MISSES", str(counts))
    monkeypatch.setenv("TUNER_ON_MISS", "ignore")
    assert "misses.db does not exist" in run(*MISSES).err
    for rows, calls in ((1, 4), (8, 3), (9, 2), (100, 1)):
        for _ in range(calls):
            tuner.gemm(torch.ones(rows, 32), w)
    tuner.silu(w)
    flush_misses()
    with Database(counts, write=True) as database:
        database.add_misses([(H100.to_json(), GEMM.workload((7, 7, 7), "bf16").to_json(), 99)])
    asked = (*MISSES, "-op", "gemm")
    assert [row["shape"]["m"] for row in run_json(*asked, "--dry-run")] == [8, 1, 100]
    assert "the misses of NVIDIA H100" in run(*asked, "--trials", 1, "--backend", "tvm").err
    assert sorted((r["op"], r["calls"]) for r in run_json("db", "misses")) == [
        ("gemm", 99),
        ("silu", 1),
    ]
    monkeypatch.setenv("TUNER_ON_MISS", "error")
    assert tuner.gemm(torch.ones(10, 32), w).min() == 32
    assert "list of its own" in run(*MISSES, "--square", status=2).err


def test_the_advised_search_reads_the_file_that_counted(db, tmp_path, monkeypatch):
    bundle = bundles.begin(tmp_path / "a bundle", {}, {})
    assert search_misses_command(bundle) == f"TUNER_MISSES='{bundle}' tuner search --misses"
    monkeypatch.setenv("TUNER_MISSES", str(counts := tmp_path / "misses.db"))
    assert search_misses_command(db) == f"TUNER_MISSES={counts} tuner search --misses --db {db}"
