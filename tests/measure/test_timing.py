import gc

import pytest
import torch

from tests.helpers import GEMM, H100
from tuner.measure import timing
from tuner.measure.memory import weight_copies
from tuner.measure.operands import Operands
from tuner.ops import get_operator
from tuner.schedules.device import find_device


class Scripted:
    """A timer that notes its turn and reads a fixed time."""

    def __init__(self, latency_us, turns):
        self.latency_us, self.turns = latency_us, turns

    def sample(self):
        self.turns.append(self.latency_us)
        return lambda: self.latency_us


def test_weights_rotate_past_the_cache():
    copies = [weight_copies(GEMM.workload((1, n, 4096), "bf16"), H100) for n in (8, 4096, 40960)]
    assert copies == [150, 36, 4]
    assert weight_copies(GEMM.workload((4096, 40960, 4096), "bf16"), H100) == 1
    experts = get_operator("moe").workload((1, 256, 8, 7168, 256), "bf16")  # of 2.8 GB
    assert weight_copies(experts, H100) == 3


def test_every_call_gets_other_weights_and_the_same_activations(target):
    data = Operands(GEMM.workload((8, 2048, 2048), "fp32"), find_device(target), seed=0)
    seen = []

    def launch(arguments):
        seen.append([t.data_ptr() for t in arguments])
        torch.matmul(arguments[0], arguments[1].T, out=arguments[2])

    samples = timing.time_alone(timing.make_timer(launch, data), None)
    assert len(samples) == 7
    assert min(samples) > 0
    assert len({x for x, _, _ in seen}) == 1
    assert len({w for _, w, _ in seen}) == len(data.rotation) > 1
    data.check(GEMM.tolerance(data.workload))


@pytest.mark.gpu
def test_a_workloads_graphs_share_their_temporaries():
    data = Operands(GEMM.workload((8, 8, 8), "fp32"), find_device("cuda"), seed=0)
    reserved = []
    for _ in range(4):
        timing.make_timer(lambda _: torch.zeros(2**24, device="cuda"), data).sample()()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[0]


@pytest.mark.gpu
def test_a_dead_graph_is_not_collected_during_a_capture():
    data = Operands(GEMM.workload((8, 8, 8), "fp32"), find_device("cuda"), seed=0)
    count = torch.zeros(1, device="cuda")
    old = [timing.make_timer(lambda _: count.add_(0), data) for _ in range(2)]

    def launch(_):
        if torch.cuda.is_current_stream_capturing() and old:
            cycle = [*old]
            cycle.append(cycle)
            old.clear()
            del cycle
            _ = [[] for _ in range(2 * gc.get_threshold()[0])]  # enough to start a collection
        count.add_(1)

    timer = timing.make_timer(launch, data)
    count.zero_()
    timer.sample()()
    assert count.item() in (1, len(data.rotation))
    assert gc.isenabled()


def test_a_slow_candidate_is_dropped_early():
    assert timing.time_alone(Scripted(16, []), best_us=10) == [16]
    assert len(timing.time_alone(Scripted(14, []), best_us=10)) == 7


def test_rivals_are_interleaved_in_changing_order():
    turns = []
    samples = timing.time_together([Scripted(us, turns) for us in (1, 2, 3)], seconds=0)
    assert samples == [[1] * 7, [2] * 7, [3] * 7]
    rounds = [tuple(turns[start : start + 3]) for start in range(0, len(turns), 3)]
    assert all(sorted(one) == [1, 2, 3] for one in rounds)
    assert len(set(rounds)) > 2


def test_a_race_spends_no_time_on_the_hopeless_or_on_what_is_settled():
    timers = [Scripted(us, []) for us in (1, 1.05, 50)]
    assert list(map(len, timing.time_together(timers, seconds=9))) == [200, 200, 1]
    assert list(map(len, timing.time_together(timers, seconds=9, enough=0.01))) == [7, 7, 1]
