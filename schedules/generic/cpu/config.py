"""The knobs of an operator's loops on a CPU. Each set of them amounts to a `Layout`."""

from dataclasses import dataclass

from tuner.schedules.knobs import Config, knob

CHUNK = 2048  # elements of a map's row in one task


@dataclass(frozen=True)
class Layout:
    vectors: int  # worked on together, so that their long chains overlap
    parallel: bool
    prefetch: bool = False  # of the next row
    splits: int = 1  # parts of each long reduction


@dataclass(frozen=True)
class LoopsConfig(Config):
    @property
    def layout(self) -> Layout:
        return Layout(**vars(self))


@dataclass(frozen=True)
class MapConfig(LoopsConfig):
    vectors: int = knob(1, 2, 4, 8)
    parallel: bool = knob(False, True)


@dataclass(frozen=True)
class RowsConfig(MapConfig):
    prefetch: bool = knob(False, True)


@dataclass(frozen=True)
class StagesConfig(MapConfig):
    splits: int = knob(1, 8, 64)


@dataclass(frozen=True)
class GroupsConfig(LoopsConfig):
    parallel: str = knob("none", "rows", "groups")  # threads share the groups in either case

    @property
    def layout(self) -> Layout:
        return Layout(4, self.parallel != "none")
