"""What the templates of the elementwise operators have in common. Each serves any of them."""

from tuner.ops import Operand
from tuner.schedules.template import C, FamilyTemplate, is_contiguous


class ElementwiseTemplate(FamilyTemplate[C]):
    def takes_layout(self, operand: Operand, strides: tuple[int, ...], misalignment: int) -> bool:
        if len(strides) == 2 and operand.name != "out":  # its rows may lie apart
            return strides[1] == 1 or operand.shape[1] == 1
        return is_contiguous(operand.shape, strides)
