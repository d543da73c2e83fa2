"""Real workers that outlive a search: starting them takes longer than most tests' trials."""

from concurrent.futures import Future
from contextlib import ExitStack, contextmanager

from tuner.measure.measurer import Measurer
from tuner.workers.compiler import CompilePool, default_jobs


class WarmWorkers(ExitStack):
    def __init__(self, store):
        super().__init__()
        self.store, self._measurers = store, {}
        self.pool = self.enter_context(CompilePool(store, default_jobs()))

    @contextmanager
    def lend(self, device, settings, store):
        """In place of `start_workers`."""
        key = device, settings.gpu_index, settings.seed, settings.patience_s
        if key not in self._measurers:
            asked = dict(zip(("index", "seed", "patience_s"), key[1:], strict=True))
            measurer = Measurer(device, **asked, quiet=self.pool.paused)
            self._measurers[key] = self.enter_context(measurer)
        yield _Copier(self, store, settings.jobs or self.pool.jobs), self._measurers[key]
        self._measurers[key].release()


class _Copier:
    """A pool whose kernels are built once for all tests, and copied to one test's store."""

    def __init__(self, workers, store, jobs):
        self._workers, self._store, self.jobs = workers, store, jobs
        self.paused, self.trace = workers.pool.paused, workers.pool.trace

    def build(self, candidate, workload, device):
        name, copied = candidate.kernel_name(workload, device), Future()

        def copy(built):
            try:
                built.result()
                copied.set_result(self._store.add(name, self._workers.store.read(name)))
            except BaseException as error:
                copied.set_exception(error)

        if name is None or (found := self._store.find(name)):
            copied.set_result(name and found)
        else:
            self._workers.pool.build(candidate, workload, device).add_done_callback(copy)
        return copied
