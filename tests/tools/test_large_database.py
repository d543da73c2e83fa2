import pytest

from tests.helpers import GEMM, execute, stored_trials, stored_winner
from tools.large_database import fill, main
from tuner.freshness import is_stale


def test_the_made_up_database_has_the_size_that_was_asked_for(db, run_json):
    fill(db, winners=12, trials=100)
    rows = run_json("db", "best")
    assert (len(rows), sum(row["trials"] for row in rows)) == (12, 100)
    assert [row["backend"] for row in rows].count("torch") == 6
    assert not any(row["stale"] for row in rows)


@pytest.mark.parametrize("stale_share", [0, 2, 1])
def test_the_trials_shown_are_the_finalists_then_the_fastest_fresh_ones(db, run_json, stale_share):
    fill(db, winners=6, trials=600)
    columns = "source, convention, versions"
    execute(db, f"INSERT INTO provenances ({columns}) VALUES ('of long ago', 1, '{{}}')")
    old = "(SELECT max(id) FROM provenances)"
    execute(db, f"UPDATE trials SET provenance = {old} WHERE id % ? = 0", stale_share)
    shown = run_json("db", "show", "--top", 9)
    for shape in {tuple(row["shape"].values()) for row in shown}:
        workload = GEMM.workload(shape, "fp32")
        ranks = {s.trial.uid: at for at, s in enumerate(stored_winner(db, workload).standings)}
        ours = [trial for trial in stored_trials(db, workload) if trial.backend == "tvm"]
        ours.sort(key=lambda t: (ranks.get(t.uid, len(ranks)), is_stale(t), t.latency_us))
        rows = [row for row in shown if (row["shape"], row["backend"]) == (workload.shape, "tvm")]
        assert [(row["latency_us"], row["stale"]) for row in rows] == [
            (round(trial.latency_us, 3), is_stale(trial)) for trial in ours[:9]
        ]
    assert len(shown) == 6 * (9 + 1)


def test_too_few_trials_are_refused():
    with pytest.raises(ValueError, match="at least as many trials, not 2"):
        main(winners=3, trials=2)
