"""An operator's loops on a GPU: its launches, each for aligned rows and for ragged ones."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from tuner.ops import Workload
from tuner.ops.declared.graph import Graph
from tuner.ops.declared.nodes import loads, product
from tuner.schedules.cuda.layouts import TMA_ALIGNMENT
from tuner.schedules.cuda.signature import launched
from tuner.schedules.device import Device
from tuner.schedules.generic.access import Peeled, Vectors
from tuner.schedules.generic.cuda.config import Layout, ThreadsConfig
from tuner.schedules.generic.cuda.machine import Gpu
from tuner.schedules.generic.cuda.maps import launch_maps
from tuner.schedules.generic.cuda.rows import Rows, launch_rows
from tuner.schedules.generic.fusion import by_stages
from tuner.schedules.generic.kernels import Fusion, Kernel
from tuner.schedules.generic.lowering.machine import either
from tuner.schedules.generic.lowering.operands import Operands


def trace(
    config: ThreadsConfig, workload: Workload, device: Device, template: Any
) -> tirx.PrimFunc:
    layout, graph = template.layout(config, workload), template.operator.graph(workload)
    fusion = template.fusion(workload, layout.splits)
    return lowered(graph, fusion, layout, device, template.alignment(workload))


def lowered(
    graph: Graph,
    fusion: Fusion,
    layout: Layout,
    device: Device,
    is_aligned: bool | None,
    rows: type[Rows] = Rows,
) -> tirx.PrimFunc:
    """If `is_aligned` is None, the function has both forms, and each call's sizes choose."""

    def launch(machine: Gpu, kernels: Sequence[Kernel], vectors: Vectors) -> None:
        if all(kernel.is_map for kernel in kernels) and layout.reads != "resident":
            launch_maps(machine, layout, kernels, vectors)
        else:
            launch_rows([rows(machine, layout, kernel, vectors) for kernel in kernels])

    def launch_ragged(machine: Gpu, kernels: Sequence[Kernel]) -> None:
        """Strided inputs go lane by lane, unless a map's turn out to be contiguous."""
        strided = [own for own in graph.inputs if own.strides]
        vectors = Peeled(layout.lanes, True, unaligned=tuple(own.name for own in strided))
        if not (strided and len(fusion.kernels) == 1 and kernels[0].is_map):
            return launch(machine, kernels, vectors)
        size = machine.operands.size
        tests = (
            size(stride) == size(product(own.shape[at + 1 :]))
            for own in strided
            for at, stride in enumerate(own.strides)
        )
        dense = replace(graph, inputs=tuple(replace(own, strides=()) for own in graph.inputs))
        return either(
            tirx.all(*tests),
            partial(launch, machine, by_stages(dense, 1).kernels, Peeled(layout.lanes, True)),
            partial(launch, machine, kernels, vectors),
        )

    def lower() -> None:
        machine = Gpu(Operands(graph, fusion, TMA_ALIGNMENT), device)
        for kernels in _launches(fusion):
            aligned, test = machine.suited(kernels, layout.lanes)
            if is_aligned is not None or layout.lanes == 1:
                test = T.bool(is_aligned or layout.lanes == 1)
            ragged = partial(launch_ragged, machine, kernels)
            either(test, partial(launch, machine, kernels, aligned), ragged)

    @T.prim_func
    def main() -> None:
        lower()

    return launched(main, layout.early_start)


def _launches(fusion: Fusion) -> Iterator[list[Kernel]]:
    """Maps that follow each other share a launch, unless one reads what another writes."""
    together: list[Kernel] = []
    for kernel in fusion.kernels:
        written = {to.tag for other in together for each in other.passes for to, _ in each.stores}
        is_free = not written & {load.tag for load in loads(*kernel.nodes)}
        if together and not (
            fusion.is_one_launch or (kernel.is_map and together[0].is_map and is_free)
        ):
            yield together
            together = []
        together.append(kernel)
    yield together
