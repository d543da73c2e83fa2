import pytest
import torch

from tests.schedules.kernel import Kernel
from tests.schedules.samples import samples
from tuner.schedules.device import find_device


@pytest.fixture(scope="module", autouse=True)
def _several_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def pool(warm_workers):
    return warm_workers.pool


@pytest.fixture
def kernel(pool, target, candidate, workload):
    """A sample's kernel. Its operator's other samples compile meanwhile."""
    device = find_device(target)
    if not candidate.accepts(workload, device):
        pytest.skip(f"not for {device}")
    library = pool.build(candidate, workload, device)
    for other, other_workload in samples(target, workload.op):
        if other.accepts(other_workload, device):
            pool.build(other, other_workload, device)
    return Kernel(candidate, workload, device, library.result())
