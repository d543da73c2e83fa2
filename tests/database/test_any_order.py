"""No order of searches, imports, checks, prunings and kills loses a kernel or a fresh trial."""

import contextlib
import itertools
import math
import random
from datetime import datetime, timedelta

import pytest

from tests.helpers import GEMM
from tests.search.paced import Brisk, Idle
from tuner.cli.main import main
from tuner.freshness import is_stale
from tuner.runtime.lookup import Lookup
from tuner.schedules import TEMPLATES
from tuner.schedules.device import cpu_device
from tuner.search_db import Database, records

WORKLOAD, DEVICE = GEMM.workload((8, 8, 8), "fp32"), cpu_device(1)
SEARCH = ("search", "--target", "cpu", "--threads", 1, "-op", "gemm", "--shape", "8x8x8")
BACKENDS = ("brisk", "idle", "brisk,idle")


class Killed(BaseException):
    pass


def served(path):
    """How long the kernel that serves really takes, under each choice of backends."""
    times = []
    for backends in BACKENDS:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TUNER_BACKENDS", backends)
            offer = Lookup(path).serving(WORKLOAD, DEVICE)
        trial = offer and offer.standing.trial
        times.append(TEMPLATES[trial.template].seconds[trial.config["step"]] if trial else math.inf)
    return times


def fresh(path):
    with Database(path) as database:
        trials = database.trials(DEVICE.to_json(), WORKLOAD.to_json())
    return {trial.uid for trial in trials if not is_stale(trial)}


def command(*words, days=0, writes=math.inf, absent=None):
    """On a machine whose clock is off by `days`, killed after `writes`, and without a plugin."""
    writing, count = Database._writing, itertools.count()

    class Clock(datetime):
        @classmethod
        def now(cls, zone):
            return datetime.now(zone) + timedelta(days)

    @contextlib.contextmanager
    def mortal(database):
        with writing(database):
            yield
            if next(count) >= writes:
                raise Killed

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Killed):
        patch.setattr(records, "datetime", Clock)
        patch.setattr(Database, "_writing", mortal)
        if absent:
            patch.delitem(TEMPLATES, absent)
        main(list(map(str, words)))


@pytest.fixture(autouse=True)
def _paced(monkeypatch):
    for template in (Brisk(), Idle()):
        monkeypatch.setitem(TEMPLATES, template.name, template)
    monkeypatch.setattr("tuner.search.budget.Race.seconds", 0)
    monkeypatch.setattr("tuner.database.verifying._RACE_S", 0)


@pytest.mark.parametrize("seed", range(4))
def test_nothing_good_is_lost(seed, tmp_path, monkeypatch):
    draw = random.Random(seed)
    clocks = {tmp_path / f"{days}.db": days for days in (0, 365, -365)}
    for step in range(30):
        path, other = draw.sample(list(clocks), 2)
        best, kept, given = served(path), fresh(path), tmp_path / "given.jsonl"
        how = {"days": clocks[path], "absent": draw.choice([None, None, Brisk.name, Idle.name])}
        how["writes"] = draw.choice([math.inf, math.inf, draw.randrange(4)])
        action = draw.choice(["search", "search", "import", "import", "verify", "prune", "upgrade"])
        if action == "search":
            asked = "--backend", draw.choice(BACKENDS), "--trials", draw.choice([1, 1, 2, 4])
            command(*SEARCH, *asked, "--db", path, **how)
        elif action == "import" and best != (theirs := served(other)) != [math.inf] * 3:
            command("db", "export", given, "--db", other, *["--winners"] * draw.randrange(2))
            command("db", "import", given, "--db", path, **how)
            best = list(map(min, best, theirs)) if how["writes"] else best
        elif action == "upgrade":  # which makes one template's trials stale everywhere
            monkeypatch.setattr(
                TEMPLATES[draw.choice([Brisk.name, Idle.name])], "convention", step + 2
            )
            continue
        elif action != "import":
            command("db", action, "--db", path, **how)
        assert all(map(float.__le__, served(path), best)), (step, action, how)
        assert fresh(path) >= kept, (step, action, how)
    assert min(min(served(path)) for path in clocks) < math.inf


def test_a_later_race_of_a_worse_backend_changes_nothing(run, db, tmp_path):
    run(*SEARCH, "--backend", "brisk")
    command(*SEARCH, "--backend", "idle", "--db", tmp_path / "ahead.db", days=365)
    run("db", "import", tmp_path / "ahead.db")
    assert served(db) == [50, 150, 50]
    assert "already tuned" in run(*SEARCH, "--backend", "brisk").err
    assert len(fresh(db)) == 4
