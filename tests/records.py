"""Databases of devices that are not here, with made-up times and real configs."""

from tests.helpers import H100
from tuner.candidates import Candidate
from tuner.schedules import TEMPLATES, plain_template, templates_of
from tuner.schedules.identity import source_hash
from tuner.schedules.knobs import Config
from tuner.schedules.versions import template_versions
from tuner.search_db import Database, Provenance, Standing, Trial


def store_race(path, workload, ours_us, vendor_us, device=H100, others=None):
    """Three generated trials, of which the last is the fastest; torch's; and `others` by name."""
    template = next(t for t in templates_of(workload.op, ["tvm"]) if t.configs(workload, device))
    ours = [Candidate(template, config) for config in template.configs(workload, device)[:3]]
    times = dict(zip(ours, (2 * ours_us, 1.25 * ours_us, ours_us), strict=True))
    times[Candidate(plain_template(workload.op), Config())] = vendor_us
    for name, latency_us in (others or {}).items():
        kind = TEMPLATES[name].config_type
        times[Candidate(TEMPLATES[name], kind(*(k.values[0] for k in kind.knobs())))] = latency_us
    keys, standings = (device.to_json(), workload.to_json()), []
    with Database(path, write=True) as database:
        for candidate, latency_us in times.items():
            kind, config = candidate.template, candidate.config.to_json()
            origin = Provenance(source_hash(kind), kind.convention, template_versions(kind))
            trial = Trial(kind.backend, kind.name, config, "ok", origin, latency_us)
            database.add_trial(*keys, trial)
            standings.append(Standing(trial, latency_us, 0.01))
        standings.sort(key=lambda s: (s.trial.template.startswith("baseline"), s.latency_us))
        database.add_confirmation(*keys, standings, {})
