"""Choose a workload's winner: time the finalists head to head, and verify them further."""

from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import TypeVar

from loguru import logger

from tuner.candidates import Candidate
from tuner.freshness import is_foreign
from tuner.measure.measurer import TrialError
from tuner.measure.results import Built, Timing
from tuner.ops import Workload, get_operator
from tuner.schedules import plain_template
from tuner.schedules.device import Device
from tuner.schedules.toolchain.errors import MachineError
from tuner.schedules.vendor.baseline import Baseline
from tuner.search.budget import Race
from tuner.search.history import History
from tuner.search.session import Session, measuring_versions
from tuner.search_db import Standing, Status, Trial

K = TypeVar("K")

MIN_GAIN = 0.01  # to unseat an incumbent, however steady the samples look
_FASTEST, _FAMILIES = 4, 5
_WITHIN = 1.25  # trials are timed apart, while clocks drift, but not by this much
_FULL_RACE = Race()


def confirm(session: Session, workload: Workload, race: Race = _FULL_RACE) -> None:
    """Record a confirmation, unless no trial has succeeded.

    A short race keeps only each template's best, since all that it keeps is verified further.
    """
    # Read again, for the trials that other processes have added meanwhile.
    history = History(session.database, workload, session.device)
    failed = set[Candidate]()

    def fail(candidate: Candidate, error: TrialError) -> None:
        if error.status == Status.COMPILE_ERROR:  # the same code has compiled before
            raise MachineError(f"this machine cannot compile {candidate.template.name} {error}")
        failure = TrialError(error.status, f"as a finalist, {error}")
        logger.warning("{} failed {}", candidate, failure)
        session.record(candidate, workload, failure)
        failed.add(candidate)

    while finalists := choose_finalists(history, failed, race.is_short):
        built = _verified(session, workload, [workload], dict.fromkeys(finalists), fail)
        if failed.intersection(finalists):
            continue
        raced = session.measurer.race([*built.values()], workload, race.seconds, MIN_GAIN / 3)
        timings = dict(zip(built, raced, strict=True))
        if race.is_short:
            timings = {c: timings[c] for c in _firsts(rank(timings, history.incumbents))}
        verified_at_test_shapes(session, workload, dict.fromkeys(timings), fail)
        if not failed.intersection(finalists):
            trials = {candidate: history.fresh[candidate] for candidate in (*finalists, *failed)}
            record_race(session, workload, history, timings, trials, race.is_final)
            return


def record_race(
    session: Session,
    workload: Workload,
    history: History,
    timings: Mapping[Candidate, Timing],
    trials: Mapping[Candidate, Trial],
    is_final: bool = False,
) -> None:
    """Store a race that supersedes those in `history`. `trials` includes unranked ones."""
    ranking = rank(timings, history.incumbents)
    winner = next((c for c in ranking if not c.template.is_baseline(workload)), ranking[0])
    standings = [
        Standing(trials[c], timings[c].latency_us, timings[c].noise)
        for c in dict.fromkeys([winner, *ranking])
    ]
    for absent, is_beaten in _absent(history, workload, session.device, trials.keys()):
        slower = (at for at, s in enumerate(standings) if s.latency_us > absent.latency_us)
        place = max(next(slower, len(standings)), is_beaten)
        if absent.trial.template not in {standing.trial.template for standing in standings[:place]}:
            standings.insert(place, absent)
    weighed = {trial.uid for trial in (*trials.values(), *history.void)}
    supersedes = history.known | weighed - {standing.trial.uid for standing in standings}
    keys = session.device.to_json(), workload.to_json()
    session.database.add_confirmation(*keys, standings, measuring_versions(), is_final, supersedes)


def _absent(
    history: History, workload: Workload, device: Device, present: Set[Candidate]
) -> Iterator[tuple[Standing, bool]]:
    """Yield the last race's leaders that could still serve, but did not run in this one.

    They keep their old times. Each comes with whether one that it stood behind was there.
    """
    is_beaten = False
    for standing in history.winner.leaders if history.winner else []:
        candidate = Candidate.of(standing.trial)
        if candidate in present:
            is_beaten = True
        elif candidate is None:
            if is_foreign(standing.trial):
                yield standing, is_beaten
        # A library that is not installed here may well be on the server.
        elif candidate.accepts(workload, device) or not (
            candidate.generated or candidate.template.applies(workload, device)
        ):
            yield standing, is_beaten


def choose_finalists(
    history: History, failed: set[Candidate], is_short: bool = False
) -> list[Candidate]:
    """Choose the fastest few of each backend, and each template's best and its incumbent.

    In a short race, a backend that is far behind sends only the last two kinds.
    """
    latency = {
        c: t.latency_us for c, t in history.fresh.items() if t.latency_us and c not in failed
    }
    ordered = sorted(latency, key=latency.__getitem__)
    finalists = []
    serving = [c for c in ordered if not isinstance(c.template, Baseline)] or ordered
    for backend in dict.fromkeys(c.template.backend for c in ordered):
        own = [c for c in ordered if c.template.backend == backend]
        limit = _WITHIN * latency[serving[0] if is_short else own[0]]
        finalists += contenders([c for c in own if latency[c] <= limit])
    # A slower template may be the only one that takes a nearby size.
    incumbents = [c for c in history.incumbents if c in latency]
    return list(dict.fromkeys([*finalists, *_firsts(ordered), *_firsts(incumbents)]))


def _firsts(ordered: Sequence[Candidate]) -> list[Candidate]:
    """Keep the first candidate of each template."""
    return list({c.template: c for c in reversed(ordered)}.values())


def contenders(ordered: Sequence[Candidate]) -> list[Candidate]:
    """Keep the fastest few, and the fastest of each of the first few families.

    A trial is too short to bring a GPU's clock down. The race is not, and a family that leaves SMs
    idle then loses more than one that waits for memory.
    """
    leaders: dict[object, Candidate] = {}
    for candidate in ordered:
        leaders.setdefault((candidate.template, candidate.config.family), candidate)
    return list(dict.fromkeys([*ordered[:_FASTEST], *list(leaders.values())[:_FAMILIES]]))


def rank(timings: Mapping[K, Timing], incumbents: Sequence[K]) -> list[K]:
    """Sort fastest first, except that an incumbent yields only to a gain beyond the noise."""
    left, ranking = dict(timings), []
    while left:
        fastest = min(left, key=lambda key: left[key].latency_us)
        holds = (key for key in incumbents if key in left and not _beats(left[fastest], left[key]))
        ranking.append(next(holds, fastest))
        del left[ranking[-1]]
    return ranking


def _beats(challenger: Timing, incumbent: Timing) -> bool:
    margin = max(MIN_GAIN, challenger.noise + incumbent.noise)
    return challenger.latency_us * (1 + margin) < incumbent.latency_us


def verified_at_test_shapes(
    session: Session,
    workload: Workload,
    libraries: Mapping[Candidate, Path | None],
    on_failure: Callable[[Candidate, TrialError], None],
) -> dict[Candidate, Built]:
    """Keep the candidates that are right at every test shape, building any that lack a library."""
    test_shapes = [*get_operator(workload.op).test_shapes(workload), workload]
    return _verified(session, workload, test_shapes, libraries, on_failure)


def _verified(
    session: Session,
    workload: Workload,
    test_shapes: Sequence[Workload],
    libraries: Mapping[Candidate, Path | None],
    on_failure: Callable[[Candidate, TrialError], None],
) -> dict[Candidate, Built]:
    passed, out, plain = {}, set(), plain_template(workload.op)
    for sized in test_shapes:
        for candidate, library in libraries.items():
            # A baseline never serves, and torch serves every miss whatever is found here.
            is_moot = candidate.template.is_baseline(sized) or candidate.template is plain
            if candidate in out or (is_moot and sized != workload):
                continue
            if not candidate.serves(sized, workload, session.device):
                continue
            try:
                built = Built(candidate, library) if library else session.build(candidate, workload)
                session.verify(built, sized)
                passed[candidate] = built
            except TrialError as error:
                on_failure(candidate, TrialError(error.status, f"at {sized}: {error}"))
                out.add(candidate)
    return {candidate: built for candidate, built in passed.items() if candidate not in out}
