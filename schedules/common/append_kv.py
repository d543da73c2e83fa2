"""What the templates that write to a paged cache have in common."""

from tuner.ops import Operand, Workload
from tuner.schedules.device import Device
from tuner.schedules.template import C, GeneratedTemplate, is_contiguous

OPS = ("append_kv", "rope_append_kv")


class AppendTemplate(GeneratedTemplate[C]):
    def __init__(self, op: str) -> None:
        self.op, self.name = op, f"{self.family}.{op}"

    def variant(self, workload: Workload, device: Device) -> dict[str, object]:
        return {**super().variant(workload, device), "dim": workload.shape["dim"]}

    def takes_layout(self, operand: Operand, strides: tuple[int, ...], misalignment: int) -> bool:
        return is_contiguous(operand.shape[-1:], strides[-1:])
