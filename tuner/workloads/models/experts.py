"""What only an engine calls: a product for each expert, and the routers that `patch` skips."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from tuner.ops import Workload, get_operator
from tuner.ops.core.dtypes import parse_dtype
from tuner.ops.moe.options import ExpertsSpec
from tuner.workloads.models.calls import Call


def is_experts(module: nn.Module) -> bool:
    """Whether a module holds the matrices of all its experts in one weight."""
    return "Expert" in type(module).__name__ and any(_stacks(module))


def _is_router(module: nn.Module) -> bool:
    return type(module).__name__.endswith(("Router", "Gate"))


def _stacks(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return ((name, w) for name, w in module.named_parameters(recurse=False) if w.ndim == 3)


def _workload(op: str, shape: Sequence[int], like: Tensor, **options: object) -> Workload:
    return get_operator(op).workload(shape, parse_dtype(like.dtype), options)


class Routing:
    """Follows the operators through a step, to see how its tokens go to the experts."""

    def __init__(self) -> None:
        self._tokens, self._chosen = 0, 0
        self._down: Call | None = None  # of the experts that are running, until they activate
        self._gating: Call | None = None  # until it shows whether it renormalises
        self._scorer: str | None = None  # the module that last took a softmax

    def called(self, path: str, module: nn.Module, workload: Workload) -> Iterator[Call]:
        """Take note of one of our operators, and yield what an engine would call for it."""
        if workload.op == "topk_gating":
            self._tokens, _, self._chosen = workload.shape.values()
        elif workload.op == "moe":
            yield from self._parts(path, module, workload)

    def seen(
        self, path: str, module: nn.Module, op: Any, given: Any, keywords: Mapping[str, Any]
    ) -> Iterator[Call]:
        """The same for one of torch's."""
        name = op.overloadpacket.__name__
        if name == "topk":
            self._tokens, self._chosen = given[0].shape[:-1].numel(), given[1]
            if self._scorer == path:
                shape = self._tokens, given[0].shape[-1], self._chosen
                self._gating = Call((path,), _workload("topk_gating", shape, _weight(module)))
        elif name == "_softmax":
            self._scorer = path
        elif name in ("div", "div_") and self._gating and self._gating.paths == (path,):
            op, workload = get_operator("topk_gating"), self._gating.workload
            self._gating = Call((path,), op.with_options(workload, {"renormalize": True}))
        elif name in ("mm", "addmm") and _is_router(module):
            shape = given[-2].shape[0], *given[-1].shape[::-1]
            product = _workload("gemm", shape, _weight(module), bias=name == "addmm")
            yield Call((path,), product, on_request=True)
        elif name in ("silu", "gelu") and self._down and is_experts(module):
            (rows, _, width), like = self._down.workload.shape.values(), given[0]
            activation = (
                _workload("swiglu", (rows, width), like)
                if name == "silu"
                else _workload("gelu", (rows * width,), like, **keywords)
            )
            yield Call((path,), activation, self._down.experts, on_request=True)
            self._down = None

    def _choice(self) -> Iterator[Call]:
        if self._gating:
            yield Call(self._gating.paths, self._gating.workload, on_request=True)
        self._gating = None

    def _parts(self, path: str, module: nn.Module, moe: Workload) -> Iterator[Call]:
        """Yield the products and the activation of one of `moe`'s experts, all on request."""
        yield from self._choice()
        (tokens, count, chosen, hidden, inner), spec = moe.shape.values(), ExpertsSpec.of(moe)
        if not is_experts(module):  # Llama 4's block, where each row has one expert
            path, tokens, chosen = f"{path}.experts", self._tokens, self._chosen
        first, kind = "gate_up_proj" if spec.gated else "up_proj", moe.dtype
        for name, shape in {
            first: (spec.parts * inner, hidden),
            "down_proj": (hidden, inner),
        }.items():
            product = get_operator("gemm").workload((tokens, *shape), kind, {"bias": spec.bias})
            yield Call((f"{path}.{name}",), product, (chosen, count), on_request=True)
        if spec.activation == "silu":
            activation = get_operator("swiglu").workload((tokens, inner), kind)
            yield Call((path,), activation, (chosen, count), on_request=True)
        elif spec.activation.startswith("gelu"):
            form = {"approximate": spec.activation.partition("_")[2] or "none"}
            activation = get_operator("gelu").workload((tokens * inner,), kind, form)
            yield Call((path,), activation, (chosen, count), on_request=True)

    def products(self, path: str, module: nn.Module, given: Sequence[Any]) -> Iterator[Call]:
        """Yield the products of one expert, each as if it took every token."""
        yield from self._choice()
        stacks = dict(_stacks(module))
        first = next(iter(stacks.values()))
        is_transposed = getattr(module, "is_transposed", first.shape[2] != given[0].shape[-1])
        for name, weight in stacks.items():
            count, n, k = weight.mT.shape if is_transposed else weight.shape
            bias = getattr(module, f"{name}_bias", None) is not None
            tokens = self._tokens or given[0].shape[:-1].numel()
            product = _workload("gemm", (tokens, n, k), weight, bias=bias)
            self._down = Call((f"{path}.{name}",), product, (self._chosen or count, count))
            yield self._down


def _weight(module: nn.Module) -> Tensor:
    return next(module.parameters())
