import itertools
import random
import sqlite3
import textwrap
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from tests.helpers import A100, GEMM, H100, execute, finish, start
from tuner.candidates import best_standing
from tuner.search_db import (
    Database,
    DatabaseError,
    Provenance,
    Standing,
    Trial,
    database_path,
    schema,
)
from tuner.search_db.records import Batch, Confirmation
from tuner.speedups import sides

DEVICE, WORKLOAD = H100.to_json(), GEMM.workload((64, 128, 256), "bf16").to_json()
FIXTURES = Path(__file__).parent / "fixtures"


def trial(latency_us, **fields):
    origin = Provenance("0" * 16, 1, {"apache-tvm": "0.27.0"})
    return Trial("tvm", "hopper.gemm", {"tile_m": 64}, "ok", origin, latency_us, **fields)


def confirm(database, winner, device=DEVICE):
    database.add_trial(device, WORKLOAD, winner)
    database.add_confirmation(device, WORKLOAD, [Standing(winner, winner.latency_us, 0.01)], {})


def restore(db, version):
    with closing(sqlite3.connect(db)) as connection:
        connection.executescript((FIXTURES / f"v{version}.sql").read_text())


def test_trials_come_back_whole(db):
    good = trial(5.5, kernel="ab" * 16, scratch_bytes=64)
    bad = replace(trial(None), status="crash", error="SIGSEGV \N{COLLISION SYMBOL}")
    with Database(db, write=True) as database:
        database.add_trial(DEVICE, WORKLOAD, good)
        reordered = WORKLOAD | {"shape": {"k": 256, "n": 128, "m": 64}}
        database.add_trial(DEVICE, reordered, bad)
        with Database(db) as reader:  # committed already
            assert reader.trials(DEVICE, WORKLOAD) == [good, bad]
            assert reader.trial_counts() == [(DEVICE, WORKLOAD, 2)]
            assert reader.winners() == []


def test_merging_is_a_union_in_any_order(db, tmp_path):
    batches = []
    for name, device in (("a", DEVICE), ("b", DEVICE), ("c", DEVICE | {"units": 114})):
        with Database(tmp_path / name, write=True) as database:
            confirm(database, trial(len(batches) + 1.0), device)
            batches.append(database.batch(device, WORKLOAD))
    for path, order in ((db, batches), (tmp_path / "reversed", batches[::-1])):
        with Database(path, write=True) as database:
            start = database.mark()
            assert (database.merge(order), database.merge(order)) == (6, 0)
            times = {w.device["units"]: w.standings[0].latency_us for w in database.winners()}
            assert times == {132: 1.0, 114: 3.0}
            assert (len(database.changed(start)), database.changed(database.mark())) == (2, [])
            assert database.batch(DEVICE, WORKLOAD).trials == batches[0].trials + batches[1].trials


def test_a_race_supersedes_those_that_its_search_knew_whatever_their_times(db):
    future = trial(1.0, created_at="2999-01-01T00:00:00.000000+00:00")  # a machine's fast clock
    later = trial(9.0)
    with Database(db, write=True) as database:
        confirm(database, future)
        confirm(database, later)
        (winner,) = database.winners()
    assert winner.standings == [Standing(later, 9.0, 0.01)]
    assert execute(db, "SELECT count(*) FROM confirmations") == [(2,)]


def test_each_device_has_its_own_winners(db):
    devices = [H100.to_json(), A100.to_json(), replace(H100, units=114).to_json()]
    with Database(db, write=True) as database:
        for latency, device in enumerate(devices, 1):
            confirm(database, trial(latency), device)
        found = [[w.standings[0].latency_us for w in database.winners(**d)] for d in devices]
    assert found == [[1], [2], [3]]


def test_a_failed_write_leaves_nothing_behind(db):
    with Database(db, write=True) as database:
        confirm(database, trial(2.0))
        with pytest.raises(DatabaseError):
            database.add_confirmation(DEVICE, WORKLOAD, [Standing(trial(None), 1.0, 0)], {})
        assert database.winners()[0].standings[0].latency_us == 2.0


def test_many_writers_lose_nothing(db):
    code = f"""
        import pathlib
        from tuner.search_db import *
        for i in range(25):
            trial = Trial("tvm", "t", {{}}, "ok", Provenance("s", 1, {{}}), 1.0 + i)
            with Database(pathlib.Path({str(db)!r}), write=True) as database:
                database.add_trial({DEVICE}, {WORKLOAD}, trial)
                database.add_confirmation({DEVICE}, {WORKLOAD}, [Standing(trial, 1.0, 0.0)], {{}})
                database.add_misses([({DEVICE}, {WORKLOAD}, 2)])
                assert len(database.winners()) == 1
        """
    for process in [start("-c", textwrap.dedent(code)) for _ in range(8)]:
        finish(process)
    with Database(db) as database:
        assert database.trial_counts() == [(DEVICE, WORKLOAD, 200)]
        assert database.misses() == [(DEVICE, WORKLOAD, 400)]
    assert execute(db, "SELECT confirmation FROM winners") == [(200,)]


def test_a_writer_killed_in_a_transaction_is_undone(db):
    with Database(db, write=True) as database:
        confirm(database, trial(2.0))
    code = f"""
        import os, sqlite3
        connection = sqlite3.connect({str(db)!r})
        connection.execute("PRAGMA cache_size = 1")
        connection.execute("UPDATE trials SET error = hex(zeroblob(500000)), latency_us = 7")
        os.kill(os.getpid(), 9)
        """
    finish(start("-c", textwrap.dedent(code)), status=-9)
    assert Path(f"{db}-journal").exists()
    with Database(db) as database:
        assert database.trials(DEVICE, WORKLOAD)[0].latency_us == 2.0


def test_reading_a_missing_database_makes_no_file(tmp_path):
    with Database(tmp_path / "absent" / "tuner.db") as database:
        assert database.winners() == []
    assert list(tmp_path.iterdir()) == []


def foreign(db):
    execute(db, "CREATE TABLE photos (name)")


def newer(db):
    restore(db, 2)
    execute(db, "PRAGMA user_version = 99")


def unreleased(db):
    restore(db, 2)
    execute(db, "PRAGMA user_version = 1")


def truncated(db):
    restore(db, 2)
    db.write_bytes(db.read_bytes()[:9000])


@pytest.mark.parametrize("write", [False, True])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda db: db.write_text("m,n,k\n" * 100), "is not a tir-tuner database"),
        (lambda db: db.write_text("x"), "is not a tir-tuner database"),
        (foreign, "is not a tir-tuner database"),
        (newer, "schema version 99, newer than"),
        (unreleased, "schema version 1, which no release reads"),
        (truncated, "it is damaged"),
    ],
)
def test_other_files_are_refused_by_name_and_left_untouched(db, make, message, write):
    make(db)
    before = db.read_bytes()
    with pytest.raises(DatabaseError, match=message) as error, Database(db, write) as database:
        database.winners()
    assert str(db) in str(error.value)
    assert db.read_bytes() == before
    assert list(db.parent.iterdir()) == [db]


@pytest.mark.parametrize("version", schema.MIGRATIONS)
def test_every_version_opens_whole(db, version):
    restore(db, version)
    with Database(db, write=True) as database:
        (winner,) = database.winners()
        assert (winner.device, winner.workload, winner.settled) == (DEVICE, WORKLOAD, True)
        assert [(s.trial.backend, s.latency_us) for s in winner.standings] == [
            ("tvm", 4.0),
            ("torch", 5.0),
        ]
        assert [t.status for t in database.trials(DEVICE, WORKLOAD)] == ["ok", "ok", "timeout"]
        assert database.misses() == [(DEVICE, WORKLOAD | {"dtype": "fp16"}, 3)]


def test_the_latest_fixture_has_todays_schema(db, tmp_path):
    """A schema change needs a migration and a fixture, not an edit of an old step."""
    restore(db, max(schema.MIGRATIONS))
    with Database(tmp_path / "new.db", write=True):
        query = "SELECT name, sql FROM sqlite_master ORDER BY name"
        assert execute(db, query) == execute(tmp_path / "new.db", query)


def test_readers_migrate_in_memory_and_writers_in_place(db, monkeypatch):
    restore(db, 2)
    before, latest = db.read_bytes(), max(schema.MIGRATIONS) + 1
    step = ("UPDATE standings SET latency_us = latency_us * 2",)
    monkeypatch.setattr(schema, "MIGRATIONS", schema.MIGRATIONS | {latest: step})
    for write in (False, True, True):
        with Database(db, write) as database:
            assert database.winners()[0].standings[0].latency_us == 8.0
        assert (db.read_bytes() == before) != write
    assert execute(db, "PRAGMA user_version") == [(latest,)]


def test_a_failed_migration_changes_nothing(db, monkeypatch):
    restore(db, 2)
    before = db.read_bytes()
    step = {max(schema.MIGRATIONS) + 1: ("DELETE FROM misses", "oops")}
    monkeypatch.setattr(schema, "MIGRATIONS", schema.MIGRATIONS | step)
    with pytest.raises(DatabaseError):
        Database(db, write=True)
    assert db.read_bytes() == before


def test_where_the_database_is(tmp_path, monkeypatch):
    assert database_path() == tmp_path / "tuner.db"
    assert database_path(tmp_path) == tmp_path / "tuner.db"
    assert database_path(f"{tmp_path}/new/") == tmp_path / "new/tuner.db"
    monkeypatch.setenv("HOME", str(tmp_path))
    assert database_path("~/a.db") == tmp_path / "a.db"
    monkeypatch.setenv("TUNER_DB", "")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    assert database_path() == tmp_path / "data/tir-tuner/tuner.db"


def test_odd_characters_in_a_path(tmp_path):
    path = tmp_path / "my tables?mode=ro#1 100% \N{GREEK SMALL LETTER MU}s.db"
    with Database(path, write=True) as database:
        confirm(database, trial(1.0))
    assert list(tmp_path.iterdir()) == [path]


def test_summaries_agree_with_the_whole_winners(db):
    draw, described = random.Random(0), []

    def kernel(each):
        return each.backend, each.config["tile_m"], each.provenance.source

    def describe(device, workload, each):
        described.append(kernel(each))
        return kernel(each)

    with Database(db, write=True) as database:
        for m, device in itertools.product(range(1, 21), (DEVICE, A100.to_json())):
            trials = [
                replace(
                    trial(draw.random()),
                    backend=draw.choice(["tvm", "torch", "cublaslt"]),
                    config={"tile_m": draw.choice([64, 128])},
                    provenance=Provenance(draw.choice("ab"), 1, {}),
                )
                for _ in range(4 + m % 3)
            ]
            races = [
                Confirmation([Standing(t, draw.random(), 0) for t in draw.sample(trials, size)], {})
                for size in (2, draw.randint(1, 4))
            ]
            workload = GEMM.workload((m, 8, 8), "bf16").to_json()
            database.merge([Batch(device, workload, trials, races)])
        found = database.summaries(lambda _, workload: workload["shape"]["m"] > 1, "tvm", describe)
        assert len(found) == 38
        assert len(described) == len(set(described))
        for summary in found:
            (winner,) = database.winners(**summary.device, **summary.workload)
            first, ours = winner.standings[0], best_standing(winner, True)
            assert summary.trials == 4 + summary.workload["shape"]["m"] % 3
            assert (summary.winner, summary.winner_us) == (kernel(first.trial), first.latency_us)
            assert summary.ours == (ours and kernel(ours.trial))
            assert summary.our_us == (ours and ours.latency_us)
            assert sorted(summary.theirs) == sorted(sides(winner.standings)[1])
