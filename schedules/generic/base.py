"""What the templates of a declared operator have in common."""

from tuner.ops import Workload
from tuner.ops.core.dtypes import DTYPES
from tuner.ops.declared.nodes import ZERO, Node, call, const, product, size_of
from tuner.ops.declared.op import DeclaredOperator
from tuner.schedules.device import Device
from tuner.schedules.generic.fusion import Fusion, Kernel, by_rows, by_stages, extents
from tuner.schedules.knobs import Config
from tuner.schedules.template import C, GeneratedTemplate, Template

_LINE = const(64)  # bytes; each temporary starts on a multiple of it
FORMS = {
    "map": "a vectorised map",
    "rows": "reductions along rows and the maps around them, in one kernel",
    "stages": "a kernel for each stage that must be stored",
}


class DeclaredTemplate(Template[C]):
    """Another declaration is another function, so no kernel that was built before may serve it."""

    def __init__(self, operator: DeclaredOperator, name: str) -> None:
        self.operator, self.op, self.name = operator, operator.name, f"{name}.{operator.name}"
        self.fingerprint, self.convention = operator.fingerprint, int(operator.fingerprint[:7], 16)


class FusedTemplate(DeclaredTemplate[C], GeneratedTemplate[C]):
    """It lowers a graph's own loops, in one of the `FORMS`. Its config has the knob `splits`."""

    pipeline = "tirx"

    def __init__(self, operator: DeclaredOperator, form: str) -> None:
        super().__init__(operator, f"{self.family}.{form}")
        self.form, self.summary = form, FORMS[form]

    def fusion(self, workload: Workload, splits: int = 1) -> Fusion | None:
        graph = self.operator.graphs[workload.dtype]
        if self.form == "rows":
            return by_rows(graph)
        is_map = not any(stage.reduced for stage in graph.stages)
        return by_stages(graph, splits) if is_map == (self.form == "map") else None

    def kernels(self, config: Config, workload: Workload) -> tuple[Kernel, ...]:
        return self._fusion(config, workload).kernels

    def applies(self, workload: Workload, device: Device) -> bool:
        fusion = self.fusion(workload)
        return (
            super().applies(workload, device)
            and fusion is not None
            and all(size_of(extent, workload.shape) > 0 for extent in extents(fusion))
        )

    def waste(self, config: C, workload: Workload, device: Device) -> str | None:
        is_moot = self._fusion(config, workload) == self.fusion(workload)
        return "no reduction is split" if is_moot and config.to_json()["splits"] != 1 else None

    def scratch_bytes(self, config: C, workload: Workload, device: Device) -> int | None:
        return size_of(scratch_layout(self._fusion(config, workload))[-1], workload.shape) or None

    def trace_arguments(self, config: C, workload: Workload, device: Device) -> tuple[object, ...]:
        return self.operator.graphs[workload.dtype], self._fusion(config, workload)

    def _fusion(self, config: Config, workload: Workload) -> Fusion:
        fusion = self.fusion(workload, int(config.to_json()["splits"]))
        assert fusion
        return fusion


def scratch_layout(fusion: Fusion) -> list[Node]:
    """The first byte of each temporary, and then the end of the last."""
    starts = [ZERO]
    for own in fusion.temporaries:
        nbytes = product((*own.shape, const(DTYPES[own.dtype].itemsize)))
        lines = call("floordiv", call("add", nbytes, const(_LINE.tag - 1)), _LINE)
        starts.append(call("add", starts[-1], call("mul", lines, _LINE)))
    return starts
