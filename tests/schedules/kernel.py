from tuner.measure.operands import Guarded
from tuner.ops import Operand


class Kernel:
    """A built candidate. One that needs scratch must first be bound to its sizes, with `at`."""

    def __init__(self, candidate, workload, device, library):
        self._built = candidate, device, library
        self._function = candidate.load(workload, device, library)
        self._scratch_bytes = candidate.scratch_bytes(workload, device)
        self.scratch = []

    def at(self, workload):
        candidate, device, library = self._built
        return Kernel(candidate, workload, device, library)

    def __call__(self, *tensors):
        if self._scratch_bytes is not None:
            operand = Operand("scratch", (self._scratch_bytes,), "int8")
            self.scratch.append(Guarded(operand, self._built[1].target))
        self._function(*tensors, *(guarded.tensor for guarded in self.scratch[-1:]))
