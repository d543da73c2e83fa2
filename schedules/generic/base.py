"""What the templates that lower a declaration have in common."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from tuner.ops import Operand, Workload
from tuner.ops.core.dtypes import DTYPES
from tuner.ops.declared.base import BuiltIn, GraphOperator
from tuner.ops.declared.nodes import ZERO, Node, call, const, product, size_of
from tuner.ops.declared.op import DeclaredOperator
from tuner.schedules.device import Device
from tuner.schedules.generic.costs import Work, work_of
from tuner.schedules.generic.fusion import by_rows, by_stages, side_by_side
from tuner.schedules.generic.kernels import Fusion, extents
from tuner.schedules.template import C, GeneratedTemplate, Template

_LINE = const(64)  # bytes; each temporary starts on a multiple of it
FORMS = {
    "map": "a vectorised map",
    "rows": "reductions along rows and the maps around them, in one kernel",
    "stages": "a kernel for each stage that must be stored",
}


class DeclaredTemplate(Template[C]):
    """Another declaration is another function, so no kernel that was built before may serve it."""

    def __init__(self, operator: GraphOperator, name: str) -> None:
        self.operator, self.op, self.name = operator, operator.name, f"{name}.{operator.name}"
        if isinstance(operator, DeclaredOperator):
            self.fingerprint = operator.fingerprint
            self.convention = int(operator.fingerprint[:7], 16)


class FusedTemplate(DeclaredTemplate[C], GeneratedTemplate[C]):
    """It lowers a graph's own loops, in one of the `FORMS`."""

    pipeline = "tirx"
    takes_groups = False  # within rows that it reduces too
    lifts_in_place = False  # whether lifted codes are made from x's own pass, and need no wider one

    def __init__(
        self,
        operator: GraphOperator,
        form: str,
        config_type: type[C],
        name: str = "",
        summary: str = "",
    ) -> None:
        super().__init__(operator, f"{self.family}.{form}")
        self.form, self.config_type = form, config_type
        self.name, self.summary = name or self.name, summary or FORMS[form]

    def fusion(self, workload: Workload, splits: int = 1) -> Fusion | None:
        """For a built-in operator, this reads the declaration, so only `trace` may ask."""
        graph = self.operator.graph(workload)
        is_map = not any(stage.reduced for stage in graph.stages)
        if isinstance(self.operator, BuiltIn):
            return by_stages(graph, 1) if is_map else by_rows(graph)
        if self.form == "rows":
            return by_rows(graph) or side_by_side(graph)
        return by_stages(graph, splits) if is_map == (self.form == "map") else None

    def works(self, workload: Workload, config: C | None = None) -> Sequence[Work]:
        """One for each kernel, or none if the declaration lacks this form at these sizes."""
        return _works(self, workload, getattr(config, "splits", 1))

    def applies(self, workload: Workload, device: Device) -> bool:
        is_lowered = self.takes_groups or self.operator.is_by_rows(workload)
        return super().applies(workload, device) and is_lowered and bool(self.works(workload))

    def waste(self, config: C, workload: Workload, device: Device) -> str | None:
        is_moot = self.works(workload, config) == self.works(workload)
        return "no reduction is split" if is_moot and getattr(config, "splits", 1) != 1 else None

    def takes_layout(self, operand: Operand, strides: tuple[int, ...], misalignment: int) -> bool:
        if operand.name in self.operator.strided:
            return strides[-1] == 1 or operand.shape[-1] == 1
        return super().takes_layout(operand, strides, misalignment)

    def scratch_bytes(self, config: C, workload: Workload, device: Device) -> int | None:
        if isinstance(self.operator, BuiltIn):
            return None
        fusion = self.fusion(workload, getattr(config, "splits", 1))
        return size_of(scratch_layout(fusion)[-1], workload.shape) or None if fusion else None

    def variant(self, workload: Workload, device: Device) -> dict[str, Any]:
        """Compatible workloads share their kernels."""
        alike = workload, *self.operator.compatible_workloads(workload)
        fixed = {name: workload.shape[name] for name in self.operator.fixed_sizes}
        return {**super().variant(min(alike, key=str), device), **fixed}

    def trace_arguments(self, config: C, workload: Workload, device: Device) -> tuple[object, ...]:
        return (self,)


@lru_cache(1024)
def _works(template: FusedTemplate[Any], workload: Workload, splits: int) -> tuple[Work, ...]:
    if isinstance(op := template.operator, BuiltIn):
        rows, width, reductions = op.rows(workload)
        instructions = op.flops(workload) / max(rows, 1) + 3 * width
        width = width if template.lifts_in_place else op.widest_pass(workload)
        return (Work(rows, width, False, reductions, instructions, op.reductions == 2),)
    fusion = template.fusion(workload, splits)
    if not fusion or any(size_of(extent, workload.shape) < 1 for extent in extents(fusion)):
        return ()
    return tuple(work_of(kernel, workload.shape) for kernel in fusion.kernels)


def scratch_layout(fusion: Fusion) -> list[Node]:
    """The first byte of each temporary, and then the end of the last."""
    starts = [ZERO]
    for own in fusion.temporaries:
        nbytes = product((*own.shape, const(DTYPES[own.dtype].itemsize)))
        lines = call("floordiv", call("add", nbytes, const(_LINE.tag - 1)), _LINE)
        starts.append(call("add", starts[-1], call("mul", lines, _LINE)))
    return starts
