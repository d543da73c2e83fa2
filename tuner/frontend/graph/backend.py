"""`torch.compile(model, backend="tuner")`. torch finds `BACKEND` through an entry point."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

import tuner.api.torch_ops  # noqa: F401
from tuner.frontend.graph import caching
from tuner.frontend.graph.appends import fuse_appends
from tuner.frontend.graph.attention import fuse_attention
from tuner.frontend.graph.context import Context
from tuner.frontend.graph.counters import join_counters
from tuner.frontend.graph.eager import mark_eager_attention
from tuner.frontend.graph.experts import mark_experts
from tuner.frontend.graph.heads import fuse_heads
from tuner.frontend.graph.inlining import inline_operators
from tuner.frontend.graph.joins import fold_norms, stack_products
from tuner.frontend.graph.llama4 import mark_llama4_experts
from tuner.frontend.graph.numbers import fix_epsilons
from tuner.frontend.graph.products import fuse_products
from tuner.frontend.graph.quantized import add_residuals, fuse_quantization, mark_others
from tuner.frontend.graph.report import FusionReport, remember
from tuner.frontend.graph.routers import join_routers, mark_routers
from tuner.frontend.graph.rows import fuse_rows
from tuner.frontend.graph.sdpa import mark_attention
from tuner.frontend.graph.slices import hoist_slices
from tuner.ops.core import inductor_internals

# Heads come before rows, which would take their norms. The joins work on the others' calls.
_PASSES = (
    fuse_attention, fuse_heads, hoist_slices, fuse_products, add_residuals, fuse_rows,
    stack_products, fold_norms, fuse_quantization, join_counters, join_routers, mark_others,
    fuse_appends,
)  # fmt: skip


def prepare(module: GraphModule) -> None:
    """Rewrite the graph that Dynamo gives."""
    fix_epsilons(module)
    for mark in (mark_experts, mark_routers, mark_llama4_experts, mark_eager_attention):
        mark(module.graph)
    inline_operators(module)
    mark_attention(module)


def fuse(module: GraphModule, kind: type[Context] = Context) -> Context:
    """Rewrite a functional graph of ATen's operators, whose nodes have their fake values."""
    context = kind(module.graph)
    for rewrite in _PASSES:
        rewrite(context)
        module.graph.eliminate_dead_code()
    module.graph.lint()
    module.recompile()
    return context


class Backend:
    __name__ = "tuner"

    def __call__(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Any:
        """`mode` and `options` are Inductor's. A graph that needs gradients is wholly its own."""
        settings = inductor_internals.settings_of(mode, options)
        values = (
            node.meta.get("example_value")
            for node in module.graph.nodes
            if node.op != "placeholder"
        )
        if any(getattr(value, "grad_fn", None) for value in values):
            return inductor_internals.compiled(module, inputs, settings)
        prepare(module)
        key = caching.cache_key()
        path, reports = caching.report_file(key, module), list[FusionReport]()
        function = inductor_internals.compiled_after(
            lambda aten: reports.append(FusionReport.of(fuse(aten))), key, module, inputs, settings
        )
        if key and reports:
            caching.save_report(path, reports[0])
        if report := reports[0] if reports else caching.saved_report(path):
            remember(report)
        return function

    def reset(self) -> None:
        """`torch.compiler.reset` calls it."""
        inductor_internals.forget_cuda_graphs()


BACKEND = Backend()
