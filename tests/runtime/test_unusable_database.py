"""A serving process runs on whatever its database is like, and says why it is untuned."""

import sqlite3
from contextlib import closing

import pytest
import torch

import tuner
from tests.helpers import assert_linear, execute, operands, wait_until
from tests.search_db.test_database import foreign, newer, restore, truncated
from tuner.runtime import misses
from tuner.runtime.misses import flush_misses
from tuner.search_db import Database


def fp32(m=64):
    return operands(m, 128, 256, torch.float32, "cpu")


@pytest.mark.parametrize(
    ("make", "message"),
    [(truncated, "it is damaged"), (foreign, "not a tir-tuner database"), (newer, "version 99")],
)
def test_calls_run_on_torch_and_the_file_is_left_alone(db, make, message):
    make(db)
    before, inputs = db.read_bytes(), fp32()
    with pytest.warns(tuner.MissWarning, match=message):
        assert_linear(tuner.gemm(*inputs), *inputs)
    assert_linear(tuner.load("gemm", (64, 128, 256), "fp32", device="cpu")(*inputs), *inputs)
    flush_misses()
    assert db.read_bytes() == before


def test_a_lock_costs_calls_their_kernels_only_while_it_is_held(tuned_cpu, monkeypatch):
    def is_served():
        try:
            return tuner.gemm(*fp32()) is not None
        except tuner.MissError:
            return False

    monkeypatch.setattr(misses, "_LOCK_WAIT_S", 0)
    with closing(sqlite3.connect(tuned_cpu, isolation_level=None)) as other:
        other.execute("BEGIN EXCLUSIVE")
        for m in (64, 63):
            with pytest.raises(tuner.MissError, match="another program is holding its lock"):
                tuner.gemm(*fp32(m))
        flush_misses()
    wait_until(is_served, 20)
    flush_misses()
    with Database(tuned_cpu) as database:
        assert {workload["shape"]["m"] for _, workload, _ in database.misses()} == {63, 64}


def test_serving_leaves_the_released_schema_as_it_is(db):
    restore(db, 2)
    with pytest.warns(tuner.MissWarning):
        tuner.gemm(*fp32())
    flush_misses()
    assert execute(db, "SELECT count(*) FROM misses") == [(2,)]
    assert execute(db, "PRAGMA user_version") == [(2,)]


def test_a_miss_says_that_another_number_of_threads_is_tuned(run, run_json, tmp_path, monkeypatch):
    here = torch.get_num_threads()
    other, asked = (
        1 + (here == 1),
        ("search", "--target", "cpu", "-op", "gemm", "--shape", "64x128x256"),
    )
    (row,) = run_json(*asked, "--threads", other, "--template", "CPU.Gem?", "--trials", 1)
    assert (f"({other} thread" in row["device"], row["template"]) == (True, "cpu.gemm")
    assert "names no template" in run(*asked, "--template", "cpu.gem", status=2).err
    run("bundle", tmp_path / "bundle")
    monkeypatch.setenv("TUNER_DB", str(tmp_path / "bundle"))
    hint = rf"set_num_threads\({other}\), and this process has {here}.*--threads {here}`"
    with pytest.warns(tuner.MissWarning, match=hint):
        tuner.gemm(*fp32(60))
