"""Every private name of torch's compiler that is used. Importing this takes seconds."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import SymInt, Tensor
from torch._functorch import config as aot_config
from torch._higher_order_ops.auto_functionalize import read_view_information_from_args
from torch._inductor import compile_fx, inductor_prims, list_mode_options, lowering
from torch._inductor.runtime.cache_dir_utils import cache_dir as cache_dir
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import GraphModule

# It calls an op that changes its arguments as if on copies. Inductor then leaves out the copies.
auto_functionalized = torch.ops.higher_order.auto_functionalized
# The same for a call that the model makes, whose arguments may be views of other tensors.
functionalized_views = torch.ops.higher_order.auto_functionalized_v2
# Inductor computes its tensor once, where it would otherwise do so for each call that reads it.
stored_once = inductor_prims.force_stride_order


def settings_of(mode: str | None, options: Mapping[str, Any] | None) -> dict[str, Any]:
    """Inductor's settings for the `mode` and the `options` of `torch.compile`."""
    given = {name.replace("-", "_"): value for name, value in (options or {}).items()}
    return {**list_mode_options(mode or "default"), **given}


def compiled(module: GraphModule, inputs: Sequence[Any], settings: dict[str, Any]) -> Any:
    return compile_fx.compile_fx(module, inputs, config_patches=settings)


def compiled_after(
    rewrite: Callable[[GraphModule], None],
    key: str | None,
    module: GraphModule,
    inputs: Sequence[Any],
    settings: dict[str, Any],
) -> Any:
    """Compile a graph that needs no gradients with Inductor, but first rewrite its ATen graph.

    A graph that torch has cached under the same `key` is not rewritten again. None is no key.
    """

    def inner(aten: GraphModule, *given: Any, **keywords: Any) -> Any:
        if keywords.get("is_inference"):
            with unset_fake_temporarily():  # it may tune
                rewrite(aten)
            _declare_calls(aten)
        with torch.compiler.config.patch(cache_key_tag=own):  # type: ignore[attr-defined]
            return compile_fx.compile_fx_inner(aten, *given, **keywords)

    # With this tuning, Inductor would first turn a product of one row into a sum.
    settings = settings | {"coordinate_descent_tuning": False}
    own = torch.compiler.config.cache_key_tag  # which suffices for the rewritten graph
    with (
        aot_config.patch({} if key else {"enable_autograd_cache": False}),
        torch.compiler.config.patch(cache_key_tag=f"{own} tuner {key}"),  # type: ignore[attr-defined]
    ):
        function = compile_fx.compile_fx(module, inputs, inner, settings)

    def without_autograd(*given: Any) -> Any:
        """Each of our calls would otherwise pass through Python twice."""
        with torch._C._AutoDispatchBelowAutograd():
            return function(*given)  # type: ignore[operator]

    return without_autograd


def _declare_calls(module: GraphModule) -> None:
    """Inductor would describe an op's first call for its log, in time exponential in its depth."""
    for node in module.graph.nodes:
        op = (
            node.args[0]
            if node.target in (auto_functionalized, functionalized_views)
            else node.target
        )
        if getattr(op, "namespace", None) == "tuner" and op not in lowering.lowerings:
            lowering.make_fallback(op, lowering.constrain_to_fake_tensors, warn=False)


def written_views(names: Sequence[str], given: Mapping[str, Any]) -> dict[str, Tensor]:
    """The tensors that a call of `functionalized_views`, with these keywords, writes to."""
    bases, kinds = given["_all_bases"], list[Any]([torch.TensorType.get()] * len(names))
    views = read_view_information_from_args([*names], kinds, dict(given), bases)
    return {name: views[name].regenerate_view(bases) for name in names}


def forget_cuda_graphs() -> None:
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees

    reset_cudagraph_trees()


def hint(size: int | SymInt) -> int | None:
    """A size in the call that is being compiled, with no guard on it. None if data decides it."""
    return size if isinstance(size, int) else size.node.hint


def expression(size: Any) -> Any:
    """A size as a SymPy expression or an int, which can be compared with no guard."""
    found = size.node.expr if isinstance(size, SymInt) else size
    return int(found) if getattr(found, "is_number", False) else found


def call_directly(overload: Any, function: Callable[..., Any]) -> None:
    """Let compiled code reach a custom op's Python kernel without torch's dispatcher."""
    dispatched = overload._op

    def call(*given: Any, **named: Any) -> Any:
        is_real = type(given[0]) is Tensor and not torch._C._len_torch_dispatch_stack()
        return (function if is_real else dispatched)(*given, **named)

    overload._op = call
