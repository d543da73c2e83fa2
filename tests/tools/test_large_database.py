import pytest

from tools.large_database import fill, main


def test_the_made_up_database_has_the_size_that_was_asked_for(db, run_json):
    fill(db, winners=12, trials=100)
    rows = run_json("db", "best")
    assert (len(rows), sum(row["trials"] for row in rows)) == (12, 100)
    assert [row["backend"] for row in rows].count("torch") == 6
    assert not any(row["stale"] for row in rows)


def test_too_few_trials_are_refused():
    with pytest.raises(ValueError, match="at least as many trials, not 2"):
        main(winners=3, trials=2)
