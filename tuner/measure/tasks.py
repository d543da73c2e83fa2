"""What the measuring worker does. It keeps one workload's operands between calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from tuner.measure.memory import bytes_needed, format_bytes, host_bytes_free
from tuner.measure.results import Built, Timing, TooBigError
from tuner.ops import Operand, Workload
from tuner.schedules.device import Device
from tuner.schedules.template import TorchTemplate
from tuner.schedules.vendor.baseline import Baseline

if TYPE_CHECKING:
    from torch import Tensor

    from tuner.measure.operands import Guarded, Operands
    from tuner.measure.timing import Launch

R = TypeVar("R")

_MOST_CACHED = 0.4  # of a GPU's memory; beyond it, earlier workloads' goes back to other programs
_CONTEXT_BYTES = 3 << 30  # the most that the search's own processes hold of a GPU, outside torch

# The driver imports this module only to name its functions, so torch is imported inside them.
_operands: Operands | None = None


def start(device: Device, index: int) -> None:
    import torch

    if device.target == "cuda":
        torch.cuda.set_device(index)
        torch.cuda.synchronize()
    else:
        torch.set_num_threads(device.units)


def prepare(workload: Workload, device: Device, seed: int) -> None:
    """Make the operands that the next calls use, unless they are there already."""
    import torch

    from tuner.measure.operands import Operands

    global _operands
    if _operands is not None and _operands.workload == workload:
        return
    _operands = None
    needed = bytes_needed(workload, device)
    if device.target == "cuda":
        if torch.cuda.memory_reserved() > _MOST_CACHED * torch.cuda.mem_get_info()[1]:
            torch.cuda.empty_cache()
        idle = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        free = torch.cuda.mem_get_info()[0] + idle
    else:
        free = host_bytes_free()
    refusal = TooBigError(f"needs {format_bytes(needed)} of memory; {format_bytes(free)} are free")
    if needed > 0.9 * free:
        raise refusal
    try:
        _operands = Operands(workload, device, seed)
    except torch.OutOfMemoryError:
        raise refusal from None


def release() -> None:
    import torch

    global _operands
    _operands = None
    torch.cuda.empty_cache()


def attempt(task: Callable[..., R], *arguments: Any) -> R:
    """A task, whose running out of a GPU's memory is its own fault only if nobody else has any."""
    import torch

    try:
        return task(*arguments)
    except torch.OutOfMemoryError:
        if _current().device.target != "cuda":
            raise
        free, total = torch.cuda.mem_get_info()
        if (others := total - free - torch.cuda.memory_reserved()) > min(_CONTEXT_BYTES, total / 8):
            raise MemoryError(f"other programs hold {format_bytes(others)} of the GPU") from None
        raise RuntimeError("it needs more memory than the GPU has") from None


def verify(built: Built) -> None:
    launch, scratch = _launcher(built)
    _current().poison_outputs()
    launch(_current().arguments)
    _current().check(built.candidate.template.tolerance(_current().workload), scratch)


def time_alone(built: Built, best_us: float | None) -> Timing:
    from tuner.measure import timing

    launch, _ = _launcher(built, timed=True)
    return Timing.of(timing.time_alone(timing.make_timer(launch, _current()), best_us))


def time_together(rivals: Sequence[Built], seconds: float, enough: float) -> list[Timing]:
    from tuner.measure import timing

    timers = [timing.make_timer(_launcher(built, timed=True)[0], _current()) for built in rivals]
    aside = [
        at for at, built in enumerate(rivals) if isinstance(built.candidate.template, Baseline)
    ]
    return [Timing.of(samples) for samples in timing.time_together(timers, seconds, enough, aside)]


def profile(built: Built) -> None:
    """One launch between the marks that Nsight Compute waits for, after one that checks it."""
    import torch

    verify(built)
    launch, _ = _launcher(built, timed=True)
    torch.cuda.synchronize()
    with torch.cuda.profiler.profile():
        launch(_current().arguments)
        torch.cuda.synchronize()


def _current() -> Operands:
    assert _operands is not None
    return _operands


def _launcher(built: Built, timed: bool = False) -> tuple[Launch, list[Guarded]]:
    """A kernel as a function of the operands, and the poisoned scratch that it is given."""
    from tuner.measure.operands import Guarded

    workload, device = _current().workload, _current().device
    function = built.candidate.load(workload, device, built.library)
    if timed and isinstance(built.candidate.template, TorchTemplate):
        function = built.candidate.template.timed(workload) or function
    if timed and isinstance(built.candidate.template, Baseline):
        function = built.candidate.template.timed(built.candidate.config, workload, device)
    derivation = built.candidate.template.derivation(workload)
    derived = _current().derived(derivation, timed) if derivation else {}
    size = built.candidate.scratch_bytes(workload, device)
    scratch = [] if size is None else [Guarded(Operand("scratch", (size,), "int8"), device.target)]

    if not derived and not scratch:  # on a CPU, whatever a launch does is timed
        return lambda arguments: function(*arguments), scratch

    def launch(arguments: Sequence[Tensor]) -> object:
        return function(*[derived.get(id(t), t) for t in arguments], *[s.tensor for s in scratch])

    return launch, scratch
