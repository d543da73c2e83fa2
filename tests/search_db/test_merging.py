"""The winner follows from the records alone, in any order and with any clocks."""

from dataclasses import replace

import pytest
from hypothesis import given, strategies as st

from tests.search_db.test_database import DEVICE, WORKLOAD, trial
from tuner.search_db import Database, Standing, merging
from tuner.search_db.records import Batch, Confirmation


def race(times, year=2026, supersedes=()):
    """Of kernels by number. `supersedes=None` makes it a race of schema 2."""
    standings = [
        Standing(replace(trial(us), config={"tile_m": at}), us, 0) for at, us in times.items()
    ]
    uids = None if supersedes is None else [other.uid for other in supersedes]
    return Confirmation(standings, {}, created_at=f"{year}-01-01T00:00:00+00:00", supersedes=uids)


def batch(*races, failures=()):
    trials = [standing.trial for each in races for standing in each.standings]
    return Batch(DEVICE, WORKLOAD, [*trials, *failures], list(races))


def ranking(winner):
    return {s.trial.config["tile_m"]: s.latency_us for s in winner.standings}


TIMES = st.dictionaries(st.integers(0, 5), st.floats(1, 99), min_size=1).map(
    lambda times: dict(sorted(times.items(), key=lambda pair: pair[1]))
)


@given(st.lists(st.tuples(TIMES, st.integers(2020, 2030)), min_size=1, max_size=4), st.randoms())
def test_races_that_never_met_keep_each_kernels_best_time(tmp_path_factory, drawn, draw):
    races = [race(times, year) for times, year in drawn]
    best = {at: min(t.get(at, 100) for t, _ in drawn) for times, _ in drawn for at in times}
    with Database(tmp_path_factory.mktemp("merged") / "tuner.db", write=True) as database:
        for each in draw.sample(races * 2, 2 * len(races)):
            database.merge([batch(each)])
        (winner,) = database.winners()
        assert ranking(winner) == best and [*ranking(winner).values()] == sorted(best.values())
        assert len(database.batch(DEVICE, WORKLOAD).confirmations) == len(races)


def test_a_superseded_race_stays_so_after_it_is_pruned_and_imported_again(db):
    lucky = race({0: 1.0, 1: 5.0}, 2030)
    with Database(db, write=True) as database:
        database.merge([batch(lucky)])
        for _ in range(2):
            database.add_confirmation(DEVICE, WORKLOAD, race({1: 5.0, 0: 6.0}).standings, {})
            database.remove([(DEVICE, WORKLOAD)], [])
        database.merge([batch(lucky)])
        assert ranking(database.winners()[0]) == {1: 5.0, 0: 6.0}


@pytest.mark.parametrize(
    ("status", "error", "serves"),
    [
        ("wrong_result", "3 of 8 elements of y are wrong", False),
        ("crash", "the worker died of SIGSEGV", False),
        ("crash", "the worker died of SIGKILL", True),
        ("run_error", "OutOfMemoryError: CUDA out of memory.", True),
        ("compile_error", "/usr/bin/gcc failed: cannot find crti.o", True),
        ("timeout", "no result within 20 s", True),
    ],
)
def test_only_a_kernels_own_fault_strikes_it_from_anothers_race(db, status, error, serves):
    theirs = race({0: 1.0, 1: 5.0})
    failure = replace(trial(None), config={"tile_m": 0}, status=status, error=error)
    with Database(db, write=True) as database:
        database.merge([batch(theirs), batch(failures=[failure])])
        database.remove([(DEVICE, WORKLOAD)], [failure.uid])
        assert (0 in ranking(database.winners()[0])) == serves
        exported = merging.winner_alone(database.batch(DEVICE, WORKLOAD))
    assert (0 in ranking(merging.winner_of(exported))) == serves


def test_a_race_of_schema_2_supersedes_only_those_whose_winner_it_timed_again():
    first = race({0: 2.9, 1: 7.0}, 2025, None)
    torch_alone = race({1: 7.1}, 2026, None)
    assert ranking(merging.winner_of(batch(first, torch_alone))) == {0: 2.9, 1: 7.0}
    again = race({2: 3.0}, 2026, None)
    again.standings.append(replace(first.standings[0], latency_us=3.2))
    assert ranking(merging.winner_of(batch(first, again))) == {2: 3.0, 0: 3.2}
