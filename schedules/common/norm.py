"""What the templates of the operators that reduce rows have in common. Each serves several."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tuner.ops import Operand
from tuner.schedules.template import C, FamilyTemplate, is_contiguous

if TYPE_CHECKING:
    from tvm import s_tir


def blocks_of(sch: s_tir.Schedule, parent: Any) -> Iterator[tuple[str, Any]]:
    """The names of all the blocks inside one, with those blocks."""
    for block in sch.get_child_blocks(parent):
        yield sch.get(block).name_hint, block
        yield from blocks_of(sch, block)


class RowsTemplate(FamilyTemplate[C]):
    def takes_layout(self, operand: Operand, strides: tuple[int, ...], misalignment: int) -> bool:
        return is_contiguous(operand.shape, strides)
