"""Exhaustively measured spaces, as CSV: a column for each knob, and `ms_NAME` for each measurement.

A time is `fail` if the config did not run, and empty if it is no part of that space. Our own files
start with `#` and JSON that names the workload and the device. NAME is then a shape, and the
template is named there too, or in a column.
"""

import csv
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, make_dataclass
from pathlib import Path
from typing import Any

from tuner.candidates import Candidate
from tuner.files import read_text
from tuner.ops import Workload, get_operator
from tuner.ops.core.workload import format_shape
from tuner.schedules import TEMPLATES
from tuner.schedules.device import Device
from tuner.schedules.knobs import Config, KnobValue, knob
from tuner.schedules.template import GENERATED, Template

Times = dict[Candidate, float | None]


@dataclass(frozen=True)
class Recorded:
    workload: Workload
    device: Device
    times: Times

    @property
    def best(self) -> float:
        return min(filter(None, self.times.values()))


class _Foreign(Template[Config]):
    """Stands for another project's kernel, of which only the knobs are known."""

    name, op, backend, targets = "recorded", "gemm", GENERATED, ("cuda",)


def write(path: Path, spaces: Sequence[Recorded]) -> None:
    """Write the spaces of workloads that differ only in shape."""
    candidates = list(dict.fromkeys(c for space in spaces for c in space.times))
    workload = spaces[0].workload.to_json()
    del workload["shape"]
    knobs = list(dict.fromkeys(name for c in candidates for name in c.config.to_json()))
    with path.open("w", newline="") as file:
        print("#", json.dumps({"workload": workload, "device": vars(spaces[0].device)}), file=file)
        writer = csv.writer(file, lineterminator="\n")
        shapes = (f"ms_{format_shape(space.workload.shape)}" for space in spaces)
        writer.writerow(["template", *knobs, *shapes])
        for c in candidates:
            times = (s.times.get(c, "") for s in spaces)
            cells = ("fail" if us is None else us and f"{float(us) / 1e3:.4g}" for us in times)
            writer.writerow([c.template.name, *map(c.config.to_json().get, knobs), *cells])


def read(path: Path) -> dict[str, Recorded]:
    """Read a file's spaces, by the name of their column."""
    lines = read_text(path).splitlines()
    about = json.loads(lines.pop(0)[1:]) if lines[0].startswith("# {") else None
    rows = list(csv.DictReader(lines, restval=""))
    columns = [name for name in (rows[0] if rows else ()) if name and name.startswith("ms_")]
    if not columns or None in rows[0] or len(columns) == len(rows[0]):
        raise ValueError(f"{path} must have a column for each knob, and times in ms_NAME")
    knobs = [{name: row[name].strip() for name in rows[0] if name not in columns} for row in rows]
    candidates = [_ours({**about, **row}) for row in knobs] if about else _foreign(knobs)
    spaces = {}
    for column in columns:
        cells = zip(candidates, (row[column].strip() for row in rows), strict=True)
        times = {c: _time(path, column, cell) for c, cell in cells if cell}
        kind: dict[str, Any] = {"dtype": "", "options": {}, "sparsity": "dense"}
        kind |= (about or {}).get("workload", {"op": "gemm", "dtype": "fp32"})
        described = kind["dtype"], kind["options"], kind["sparsity"]
        workload = get_operator(kind["op"]).workload(column[3:] if about else (1, 1, 1), *described)
        device = Device(**about["device"]) if about else Device("cuda", column[3:], "sm_0", 1)
        if any(times.values()):
            spaces[column] = Recorded(workload, device, times)
    return spaces


def _time(path: Path, column: str, cell: str) -> float | None:
    if cell.lower() == "fail":
        return None
    try:
        if 0 < float(cell) < math.inf:
            return float(cell) * 1e3
    except ValueError:
        pass
    raise ValueError(f"{path}: {column} has {cell!r}; a time is above zero, `fail` or empty")


def _ours(row: Mapping[str, str]) -> Candidate:
    template = TEMPLATES[row["template"]]
    config = {k.name: k.parse(row[k.name]) for k in template.config_type.knobs()}
    return Candidate(template, template.config_type(**config))


def _foreign(rows: Sequence[Mapping[str, str]]) -> list[Candidate]:
    columns: list[list[KnobValue]] = []
    for name in rows[0]:
        texts = [row[name] for row in rows]
        columns.append([*map(int, texts)] if all(map(str.isdecimal, texts)) else [*texts])
    fields = [(f"knob_{at}", Any, knob(*sorted(set(c)))) for at, c in enumerate(columns)]
    kind, template = make_dataclass("Knobs", fields, bases=(Config,), frozen=True), _Foreign()
    return [Candidate(template, kind(*values)) for values in zip(*columns, strict=True)]
