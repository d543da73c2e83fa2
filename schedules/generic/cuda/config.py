"""The knobs of an operator's loops on a GPU. Each set of them amounts to a `Layout`."""

from dataclasses import dataclass
from typing import Any

from tuner.schedules.knobs import Config, knob


@dataclass(frozen=True)
class Layout:
    """How threads share the elements. A row that is `resident` is read once, into registers.

    One that is `streamed` is read at each pass, and `online` joins the first two passes.
    """

    threads: int  # in a block
    lanes: int
    vectors: int  # that each thread has in flight
    threads_per_row: int  # in each block; a map's rows get as many threads as they need
    cluster: int = 1  # blocks that share a row
    reads: str = "streamed"
    splits: int = 1  # parts of each long reduction
    evict: bool = False  # a row's last pass, and its results, leave L2 to the rows still to be read
    early_start: bool = False  # programmatic dependent launch
    index: str = "int64"  # the type in which a lone row's vectors are counted

    @property
    def values(self) -> int:
        return self.vectors * self.lanes

    @property
    def span(self) -> int:
        """The elements of a row that its threads work on at once."""
        return self.threads_per_row * self.cluster * self.values


@dataclass(frozen=True)
class ThreadsConfig(Config):
    def layout(self, lanes: int) -> Layout:
        """For an operator whose widest vectors have so many lanes."""
        raise NotImplementedError


@dataclass(frozen=True)
class MapConfig(ThreadsConfig):
    threads: int = knob(64, 128, 256, 512)
    vectors: int = knob(1, 2, 4)
    early_start: bool = knob(False, True)

    def layout(self, lanes: int) -> Layout:
        return Layout(self.threads, lanes, self.vectors, self.threads, early_start=self.early_start)


@dataclass(frozen=True)
class OneVectorConfig(ThreadsConfig):
    threads: int = knob(128, 256, 512)
    values: int = knob(1, 2, 4, 8)  # for each thread

    def layout(self, lanes: int) -> Layout:
        lanes = min(lanes, self.values)
        return Layout(self.threads, lanes, self.values // lanes, self.threads)


@dataclass(frozen=True)
class StreamedConfig(ThreadsConfig):
    threads_per_row: int = knob(32, 64, 128, 256, 512, 1024)

    def layout(self, lanes: int) -> Layout:
        return _rows(self.threads_per_row, lanes, 1)


@dataclass(frozen=True)
class OnlineConfig(StreamedConfig):
    def layout(self, lanes: int) -> Layout:
        return _rows(self.threads_per_row, lanes, 1, reads="online")


@dataclass(frozen=True)
class ResidentConfig(ThreadsConfig):
    threads_per_row: int = knob(*(2**power for power in range(2, 11)))
    vectors: int = knob(1, 2, 3, 4, 6, 8)
    cluster: int = knob(1, 2, 4, 8)
    early_start: bool = knob(False, True)

    def layout(self, lanes: int) -> Layout:
        return _rows(lanes=lanes, reads="resident", **self.to_json())


@dataclass(frozen=True)
class GroupsConfig(ThreadsConfig):
    threads_per_row: int = knob(*(2**power for power in range(1, 11)))  # or per group
    vectors: int = knob(1, 2, 3, 4, 6, 8)
    early_start: bool = knob(False, True)

    def layout(self, lanes: int) -> Layout:
        return _rows(lanes=lanes, reads="resident", **self.to_json())


@dataclass(frozen=True)
class RowsConfig(ResidentConfig):
    reads: str = knob("resident", "streamed", "online")
    evict: bool = knob(False, True)

    def layout(self, lanes: int) -> Layout:
        return _rows(lanes=lanes, **self.to_json())


@dataclass(frozen=True)
class StagesConfig(ThreadsConfig):
    threads_per_row: int = knob(*(2**power for power in range(2, 11)))
    vectors: int = knob(1, 2, 4, 8)
    splits: int = knob(1, 16, 256)
    early_start: bool = knob(False, True)

    def layout(self, lanes: int) -> Layout:
        return _rows(lanes=lanes, **self.to_json())


def _rows(threads_per_row: Any, lanes: int, vectors: Any, **others: Any) -> Layout:
    return Layout(max(threads_per_row, 128), lanes, vectors, threads_per_row, **others)
