import json

import pytest

from tests.helpers import execute, finish, start, stored_trials
from tools.check_sweep import draw, main, summary
from tuner.schedules.device import cpu_device

CPU = cpu_device(1)


def test_the_drawn_workloads_are_searched_apart_and_raced(tuned_cpu):
    before, reference = tuned_cpu.read_bytes(), tuned_cpu.with_name("reference.db")
    flags = "--workloads=1", "--trials=3", "--target=cpu"
    found = json.loads(finish(start("-m", "tools.check_sweep", reference, *flags)).stdout)
    (workload,) = draw(tuned_cpu, CPU, 1, seed=0)
    assert found["workloads"].keys() == {str(workload)}
    assert found["workloads"][str(workload)].keys() == {"served", "generated"}
    assert len(stored_trials(reference, workload)) == 3
    assert tuned_cpu.read_bytes() == before


def test_the_means_are_geometric_and_kept_apart():
    found = summary({"a": {"served": 0.25, "generated": 0.5}, "b": {"served": 1.0}})
    assert found["served"] == {"mean": 0.5, "lowest": 0.25}
    assert found["generated"] == {"mean": 0.5, "lowest": 0.5}


def test_what_cannot_be_compared_is_refused(tuned_cpu):
    with pytest.raises(ValueError, match="another database"):
        main(tuned_cpu, target="cpu")
    with pytest.raises(ValueError, match=r"has 5 winners for .*, fewer than 30"):
        draw(tuned_cpu, CPU, 30, seed=0)
    execute(tuned_cpu, "UPDATE provenances SET convention = -id")
    with pytest.raises(ValueError, match="is stale"):
        draw(tuned_cpu, CPU, 1, seed=0)
