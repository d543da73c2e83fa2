"""A host is a process that runs an agent. Local hosts serve this machine's GPUs."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from tuner.workers.process import Worker, WorkerCrashError

R = TypeVar("R")


class HostLostError(RuntimeError):
    """A host's process or machine has gone, with whatever it had not yet reported."""


@dataclass(frozen=True)
class Seat:
    """Describes the part of a machine that an agent may use."""

    target: str
    index: int = 0  # of a GPU, among those that it sees
    threads: int | None = None  # the most for CPU kernels
    sharers: int = 1  # agents on the machine, which divide its cores for compiling


class Host(ABC):
    """A process that starts at the first call, and again after it is lost or closed."""

    def __init__(self, name: str, seat: Seat) -> None:
        self.name, self.seat = name, seat

    @abstractmethod
    def call(self, function: Callable[..., R], *arguments: Any) -> R:
        """Run a module-level function there. What it raises is raised here."""

    @abstractmethod
    def close(self) -> None: ...

    @property
    def is_gone(self) -> bool:
        """Return whether its machine is known to have left, so that it cannot start again."""
        return False


class LocalHost(Host):
    def __init__(self, name: str, seat: Seat) -> None:
        super().__init__(name, seat)
        self._worker = Worker()

    def call(self, function: Callable[..., R], *arguments: Any) -> R:
        try:
            return self._worker.call(function, *arguments)
        except WorkerCrashError as error:
            raise HostLostError(str(error)) from error

    def close(self) -> None:
        self._worker.stop()


def local_hosts(target: str) -> list[Host]:
    """Make a host for each visible GPU, or none unless there are several."""
    import torch

    count = torch.cuda.device_count() if target == "cuda" else 0
    seats = (Seat(target, index, sharers=count) for index in range(count * (count > 1)))
    return [LocalHost(f"GPU {seat.index}", seat) for seat in seats]
