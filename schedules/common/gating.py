"""What the templates of `topk_gating` have in common."""

from __future__ import annotations

from tuner.ops import Operand
from tuner.schedules.template import C, GeneratedTemplate, is_contiguous


class GatingTemplate(GeneratedTemplate[C]):
    op = "topk_gating"

    def takes_layout(self, operand: Operand, strides: tuple[int, ...], misalignment: int) -> bool:
        return is_contiguous(operand.shape, strides)
