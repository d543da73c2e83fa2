"""Measure every config of some templates on some shapes, for `replay_search.py`.

python -m tools.record_space OUT.csv hopper.gemm --dtype bf16 --shape 512x4096x4096 ...
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from tools import spaces
from tools.running import run
from tools.spaces import Recorded, Times
from tuner.candidates import Candidate
from tuner.cli import flags, terminal
from tuner.measure.measurer import TrialError
from tuner.ops import Workload, get_operator
from tuner.ops.core.parsing import parse_pairs
from tuner.ops.weights.sparse.patterns import DENSE
from tuner.schedules import GENERATED, TEMPLATES
from tuner.schedules.device import find_device
from tuner.schedules.knobs import KnobValue
from tuner.schedules.template import Template
from tuner.search.session import Session, open_session
from tuner.search.settings import Settings
from tuner.search_db import database_path


def _measure(
    session: Session, workload: Workload, candidates: list[Candidate], seconds: float
) -> Times:
    """Time all the candidates in one interleaved race, so that drift favours none."""
    times: Times = dict.fromkeys(candidates)
    verified = []
    for candidate in candidates:
        try:
            built = session.build(candidate, workload)
            session.measurer.verify(built, workload)
            verified.append(built)
        except TrialError as error:
            terminal.note(f"{workload}: {candidate} failed: {error}")
    timings = session.measurer.race(verified, workload, seconds) if verified else []
    return times | {b.candidate: t.latency_us for b, t in zip(verified, timings, strict=True)}


def _kept(template: Template[Any], given: Mapping[str, str]) -> dict[str, set[KnobValue]]:
    knobs = {k.name: k for k in template.config_type.knobs()}
    for name in given.keys() - knobs.keys():
        raise ValueError(f"{template.name} has no knob {name!r}; it has {', '.join(knobs)}")
    return {name: set(map(knobs[name].parse, texts.split("/"))) for name, texts in given.items()}


def main(
    out: Path,
    templates: list[str],
    shape: Annotated[list[str], typer.Option(help="Repeats.")],
    dtype: str = "bf16",
    sparsity: str = DENSE,
    option: flags.Options = None,
    knob: Annotated[list[str] | None, typer.Option(help="Keep only NAME=VALUE/VALUE/...")] = None,
    seconds: Annotated[float, typer.Option(help="For each shape's race.")] = 1,
    target: flags.Target = None,
    db: flags.Db = None,
) -> None:
    """Write the space as CSV. Only kernels are added to the database's folder."""
    for name in templates:
        if name not in TEMPLATES or TEMPLATES[name].backend != GENERATED:
            raise ValueError(f"{name!r} is no generated template; see `tuner ops`")
    chosen, device = [TEMPLATES[name] for name in templates], find_device(target)
    if len({template.op for template in chosen}) > 1:
        raise ValueError("the templates must be of one operator")
    kept = {template: _kept(template, parse_pairs(knob or (), "knob")) for template in chosen}
    described = dtype, parse_pairs(option or (), "option"), sparsity, device.target
    plan = {
        workload: [
            Candidate(template, config)
            for template in chosen
            for config in template.configs(workload, device)
            if all(getattr(config, name) in values for name, values in kept[template].items())
        ]
        for workload in (get_operator(chosen[0].op).workload(each, *described) for each in shape)
    }
    if empty := [workload for workload, candidates in plan.items() if not candidates]:
        raise ValueError(
            f"there is no such config for {empty[0]} on {device};"
            " `tuner ops` lists what each template needs"
        )
    recorded = []
    with open_session(database_path(db), device, Settings(), write=False) as session:
        for workload, candidates in plan.items():
            for candidate in candidates:
                session.pool.build(candidate, workload, device)
        for workload, candidates in plan.items():
            times = _measure(session, workload, candidates, seconds)
            recorded.append(Recorded(workload, device, times))
            spaces.write(out, recorded)


if __name__ == "__main__":
    run(main)
