"""A declared operator in torch's own operators, which serves misses and gradients."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tuner.ops import Workload
from tuner.ops.declared.arguments import described
from tuner.ops.declared.op import DeclaredOperator
from tuner.schedules.device import Device
from tuner.schedules.generic.base import DeclaredTemplate
from tuner.schedules.knobs import Config
from tuner.schedules.template import KernelFunction, TorchTemplate

if TYPE_CHECKING:
    from torch import Tensor


class Fallback(DeclaredTemplate[Config], TorchTemplate):
    summary = "the declaration, evaluated by torch in fp32"

    operator: DeclaredOperator

    def __init__(self, operator: DeclaredOperator) -> None:
        super().__init__(operator, "fallback")

    def bind(self, config: Config, workload: Workload, device: Device) -> KernelFunction:
        count = len(self.operator.arguments)

        def kernel(*arguments: Any) -> None:
            for out, result in zip(
                arguments[count:], self._results(workload, arguments[:count]), strict=True
            ):
                out.copy_(result)

        return kernel

    def function(self, workload: Workload) -> Callable[..., Tensor | tuple[Tensor, ...]]:
        def run(*arguments: Any) -> Tensor | tuple[Tensor, ...]:
            _, _, shapes = described(self.operator.graphs, arguments)
            pairs = zip(self._results(workload, arguments), shapes, strict=True)
            results = tuple(result.view(shape) for result, shape in pairs)
            return results if results[1:] else results[0]

        return run

    def _results(self, workload: Workload, arguments: Any) -> list[Tensor]:
        import torch

        from tuner.ops.declared.evaluation import Evaluation, rounded

        graph, sizes = self.operator.graphs[workload.dtype], workload.shape
        folded = [
            value.reshape(own.sized(sizes)) if own.shape else value
            for own, value in zip(graph.inputs, arguments, strict=True)
        ]
        results = Evaluation(graph, sizes, folded, torch.float32).results()
        return [
            rounded(result, own.dtype) for result, own in zip(results, graph.results, strict=True)
        ]
