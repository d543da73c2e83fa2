"""torch keeps compiled graphs on disk. This says when one still holds, and keeps its report."""

import hashlib
import json
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
from torch.fx import GraphModule

import tuner
from tuner.frontend.graph.report import FusionReport
from tuner.ops import stored_workload
from tuner.ops.core.inductor_internals import cache_dir
from tuner.runtime.catalog import open_catalog
from tuner.runtime.dispatch import TUNE
from tuner.search_db import database_path


def cache_key() -> str | None:
    """All that decides a fusion besides the graph. None while tuning, which changes that."""
    if TUNE.get():
        return None
    path, variables = database_path(), map(os.environ.get, ("TUNER_BACKENDS", "TUNER_TABLES"))
    return _hash(
        _passes_hash(), path, open_catalog(path).mark(), *variables, torch.get_num_threads()
    )


def save_report(path: Path, report: FusionReport) -> None:
    calls = [(own, workload.to_json(), count) for (own, workload), count in report.calls.items()]
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps([calls, report.left, report.notes]))


def saved_report(path: Path) -> FusionReport | None:
    try:
        calls, left, notes = json.loads(path.read_text())
    except (OSError, ValueError):
        return None
    return FusionReport({(own, stored_workload(w)): count for own, w, count in calls}, left, notes)


def report_file(key: str | None, module: GraphModule) -> Path:
    inputs = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
    return Path(cache_dir(), "tuner", f"{_hash(key, module.code, inputs)}.json")


@cache
def _passes_hash() -> str:
    files = sorted(Path(__file__).parent.glob("*.py"))
    return _hash(tuner.__version__, *(path.read_bytes() for path in files))


def _hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
