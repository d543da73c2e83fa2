"""What the schedules of the operators that reduce rows have in common."""

from collections.abc import Iterator
from typing import Any

from tvm import s_tir


def blocks_of(sch: s_tir.Schedule, parent: Any) -> Iterator[tuple[str, Any]]:
    """Yield the name and the handle of every block inside `parent`."""
    for block in sch.get_child_blocks(parent):
        yield sch.get(block).name_hint, block
        yield from blocks_of(sch, block)
