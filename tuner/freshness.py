"""Whether a stored trial still describes the kernel that today's code would run.

A trial stores the hashes of its template's source and of its kernel's code. Once the source has
changed, `recheck` traces the kernel again, and the trial stays fresh if the code is the same.
"""

from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from loguru import logger
from platformdirs import user_cache_path

from tuner.candidates import Candidate
from tuner.schedules import TEMPLATES
from tuner.schedules.identity import source_hash
from tuner.schedules.toolchain.checks import has_tvm
from tuner.schedules.toolchain.errors import CompileError
from tuner.schedules.versions import template_versions
from tuner.search_db import Trial
from tuner.search_db.records import Json
from tuner.search_db.shipped import file_name
from tuner.stored import readable, stored_device
from tuner.workers.compiler import CompilePool, default_jobs

_VERDICTS: dict[Path, str] = {}  # today's code for a stored one, by the file that keeps it


def is_foreign(trial: Trial) -> bool:
    """Whether its template is a plugin's that is not loaded, so that nothing here can judge it."""
    return trial.template not in TEMPLATES


def is_stale(trial: Trial) -> bool:
    """Whether the kernel's code, its knobs or its packages have changed, as far as is known.

    A package that is absent has not changed: a server needs no compiler.
    """
    if (candidate := Candidate.of(trial)) is None:
        return True
    then, versions = trial.provenance, template_versions(candidate.template)
    return (
        then.convention != candidate.template.convention
        or any(then.versions.get(name) != now for name, now in versions.items())
        or has_other_code(trial)
    )


def is_known_stale(trial: Trial) -> bool:
    """Whether it is stale, and not merely from a plugin that is not loaded."""
    return not is_foreign(trial) and is_stale(trial)


def has_other_code(trial: Trial) -> bool:
    """Whether its template, which must be known, has not been shown to give the same kernel."""
    then = trial.provenance
    if then.source == source_hash(TEMPLATES[trial.template]):
        return False
    return then.code is None or _todays_code(trial) != then.code


def recheck(trials: Iterable[tuple[Json, Json, Trial]], pool: CompilePool | None = None) -> None:
    """Trace the kernels of these trials, each with its device and workload, if that is needed."""
    doubtful = {}
    for device, stored, trial in trials:
        if trial.provenance.code and not is_foreign(trial) and has_other_code(trial):
            candidate, workload = Candidate.of(trial), readable(stored)
            if candidate and candidate.generated and workload and _todays_code(trial) is None:
                doubtful[_verdict_file(trial)] = candidate, workload, stored_device(device)
    if not doubtful or not has_tvm():
        return
    logger.info("comparing {} stored kernels with today's code, once", len(doubtful))
    with ExitStack() as stack:
        pool = pool or stack.enter_context(CompilePool(None, default_jobs()))
        for path, traced in [(path, pool.trace(*kernel)) for path, kernel in doubtful.items()]:
            try:
                _VERDICTS[path] = traced.result()
            except CompileError:
                _VERDICTS[path] = "none"
            with suppress(OSError):  # without the cache, the next process traces it again
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(_VERDICTS[path])


def _verdict_file(trial: Trial) -> Path:
    source, code = source_hash(TEMPLATES[trial.template]), file_name(str(trial.provenance.code))
    return user_cache_path("tir-tuner") / "code" / f"{source}-{code}"


def _todays_code(trial: Trial) -> str | None:
    if (path := _verdict_file(trial)) not in _VERDICTS:
        with suppress(OSError):
            _VERDICTS[path] = path.read_text()
    return _VERDICTS.get(path) or None
