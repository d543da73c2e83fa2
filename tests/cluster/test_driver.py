"""The driver over processes of this machine, which stand in for its GPUs."""

import os
import signal

import pytest

from tests.helpers import A100, GEMM, H100, execute
from tuner.cluster import agent, driver
from tuner.cluster.hosts import LocalHost, Seat
from tuner.cluster.jobs import Jobs
from tuner.schedules.toolchain.errors import ToolchainError
from tuner.search.outcomes import Outcome, Result
from tuner.search.settings import Settings

pytestmark = pytest.mark.slow

WORKLOADS = [GEMM.workload((m, 64, 96), "fp32") for m in range(32, 72)]


def die(*arguments):
    os.kill(os.getpid(), signal.SIGKILL)


class DyingOnce(LocalHost):
    """Right after it has reported a trial."""

    lives = 2

    def call(self, function, *arguments):
        result = super().call(die if self.lives == 1 else function, *arguments)
        self.lives -= self.lives == 2 and function is agent.report and bool(result.batches)
        return result

    def close(self):
        self.lives = 0
        super().close()


def test_a_lost_process_is_replaced_and_its_reported_trials_are_kept(db):
    host, settings = DyingOnce("host", Seat("cpu", threads=1)), Settings(trials=4, jobs=1)
    ((device, outcomes),) = driver.search(WORKLOADS[:1], [host], db, settings).items()
    assert (device.units, outcomes[0].result) == (1, Result.TUNED)
    assert execute(db, "SELECT count(*), count(DISTINCT template || config) FROM trials") == [
        (4, 4)
    ]
    names = {name for (name,) in execute(db, "SELECT kernel FROM trials WHERE backend = 'tvm'")}
    assert names == {path.stem for path in db.with_name("tuner.db.kernels").iterdir()}


def test_a_host_with_other_templates_is_refused(db, monkeypatch):
    monkeypatch.setattr(agent, "source_hash", lambda template: "edited here")
    with pytest.raises(ToolchainError, match="host: its tir-tuner differs"):
        driver.search(WORKLOADS[:1], [LocalHost("host", Seat("cpu"))], db, Settings(trials=1))


def test_each_kind_of_device_gets_every_workload_once():
    jobs, given = Jobs(WORKLOADS, 4, float("inf")), {H100: [], A100: []}
    while any(len(own) < len(WORKLOADS) for own in given.values()):
        for device, own in given.items():
            job, _ = jobs.take(device)
            own += job
            jobs.finish(device, [Outcome(workload, Result.TUNED) for workload in job])
    assert given == {H100: WORKLOADS, A100: WORKLOADS}
    assert jobs.take(H100) == ([], None)


def test_a_workload_that_kills_its_hosts_fails_alone():
    jobs = Jobs(WORKLOADS, 2, float("inf"))
    while job := jobs.take(H100)[0]:
        if WORKLOADS[2] in job:
            jobs.lose(H100, job, "killed")
        else:
            jobs.finish(H100, [Outcome(workload, Result.TUNED) for workload in job])
    bad = [(each.workload, each.detail) for each in jobs.outcomes()[H100] if each.is_bad]
    assert bad == [(WORKLOADS[2], "killed")]
