"""The operators as `torch.ops.tuner.*`: what torch.compile and torch.export see of a call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tuner.ops import OPERATORS, Operator
from tuner.ops.core.dtypes import DTYPES
from tuner.ops.core.operator import Call
from tuner.ops.core.torch_internals import is_transformed
from tuner.ops.weights.ggml.weight import QuantWeight
from tuner.ops.weights.packed import PackedWeight
from tuner.ops.weights.prepacked.weight import PrepackedWeight
from tuner.ops.weights.sparse.weight import SparseWeight
from tuner.runtime.arguments import Arguments, Options, check_out, check_tensors

if TYPE_CHECKING:
    from tuner.runtime.dispatch import Dispatcher

# Exported programs hold these, so a schema only ever gains keywords that have defaults. The
# positional part is the operator's `arguments`. `packing` says what a packed w's bytes mean.
SCHEMAS = {
    "gemm": "(Tensor x, Tensor w, Tensor? bias=None, Tensor? x_scale=None, Tensor? w_scale=None, *,"
    " str? activation=None, str? out_dtype=None, bool fast_accum=False, bool allow_tf32=False,"
    " bool lifted=False, str? packing=None) -> Tensor",
    "quantize_rows": "(Tensor x, Tensor? scale=None, *, str out_dtype, int? group_size=None,"
    " str? lift=None) -> Tensor[]",
    "quant_gemv": "(Tensor x, Tensor w, *, str packing) -> Tensor",
    "dequantize": "(Tensor w, *, str dtype, str packing) -> Tensor",
    "attention": "(Tensor q, Tensor k, Tensor v, float scale, Tensor? kv_starts=None,"
    " Tensor? kv_lens=None, *, bool causal=False, int? window=None) -> Tensor",
    "topk_gating": "(Tensor logits, *, int k, bool renormalize=False) -> (Tensor, Tensor)",
    "rms_norm": "(Tensor x, Tensor? weight, float eps=1e-6, Tensor? residual=None,"
    " float weight_offset=0.) -> Tensor[]",
    "layer_norm": "(Tensor x, Tensor? weight, Tensor? bias, float eps=1e-5) -> Tensor",
    "softmax": "(Tensor x) -> Tensor",
    "silu": "(Tensor x) -> Tensor",
    "gelu": "(Tensor x, *, str? approximate=None) -> Tensor",
    "swiglu": "(Tensor gate, Tensor up) -> Tensor",
    "add": "(Tensor x, Tensor y) -> Tensor",
    "axpy": "(float a, Tensor x, Tensor y) -> Tensor",
    "dot": "(Tensor x, Tensor y) -> Tensor",
    "cosine_topk": "(Tensor queries, Tensor vectors, *, int k) -> (Tensor, Tensor)",
}

_WEIGHTS = {weight.kind: weight for weight in (PrepackedWeight, QuantWeight, SparseWeight)}
_KEYWORDS = {
    name: [a.name for a in torch._C.parse_schema(name + schema).arguments if a.kwarg_only]
    for name, schema in SCHEMAS.items()
}
_LIBRARY = torch.library.Library("tuner", "DEF")


def traced(op: Operator, arguments: Arguments, out: Tensor | None, options: Options) -> Any:
    """A public function's call, as its custom op. The compiler traces this function."""
    keywords: dict[str, object] = {
        name: str(value) if isinstance(value, torch.dtype) else value
        for name, value in options
        if name in _KEYWORDS[op.name] and value is not None and value != "none"
    }
    plain = []
    for argument in arguments:
        if isinstance(argument, PackedWeight):
            keywords["packing"] = argument.packing
        plain.append(argument.data if isinstance(argument, PackedWeight) else argument)
    results = getattr(torch.ops.tuner, op.name).default(*plain, **keywords)
    if not isinstance(results, Tensor):
        results = results[0] if len(results) == 1 else tuple(results)
    if out is None:
        return results
    if not isinstance(results, Tensor) or (out.shape, out.dtype) != (results.shape, results.dtype):
        check_out(op, op.describe(arguments, dict(options)), out)
    return out.copy_(results)


@cache
def _dispatcher() -> Dispatcher:
    """Imported at the first call, since `import tuner` registers the ops and must stay quick."""
    from tuner.runtime.dispatch import FOR_CUSTOM_OPS

    return FOR_CUSTOM_OPS


class _Custom:
    """One operator's kernels, for torch's dispatcher. That leaves out what is at its default."""

    def __init__(self, op: Operator) -> None:
        self._op = op
        _LIBRARY.define(op.name + SCHEMAS[op.name], tags=[torch.Tag.pt2_compliant_tag])
        self._overload = getattr(torch.ops.tuner, op.name).default
        self._defaults = [a.default_value for a in self._overload._schema.arguments]
        self._returns_list = SCHEMAS[op.name].endswith("[]")
        _LIBRARY.impl(op.name, self._run, "CompositeExplicitAutograd")
        _LIBRARY.impl(op.name, self._track, "Autograd", with_keyset=True)
        _LIBRARY.impl(op.name, self._on_torch, "FuncTorchBatchedDecomposition")
        torch.library.register_fake(self._overload, self._fake, lib=_LIBRARY)

    def _run(self, *given: Any, **keywords: Any) -> Any:
        arguments = self._arguments(given, keywords)
        return self._returned(
            _dispatcher().call(self._op, arguments, None, tuple(keywords.items()))
        )

    def _track(self, keys: Any, *given: Any, **keywords: Any) -> Any:
        if is_transformed() or (torch.is_grad_enabled() and torch._C._any_requires_grad(*given)):
            return self._on_torch(*given, **keywords)
        with torch._C._AutoDispatchBelowAutograd():
            below = keys & torch._C._after_autograd_keyset
            return self._overload.redispatch(below, *given, **keywords)

    def _on_torch(self, *given: Any, **keywords: Any) -> Any:
        """The call as torch's own operators, which have derivatives and can be batched."""
        from tuner.runtime.plans import laid_out, plain_plan

        arguments = self._arguments(given, keywords)
        call = self._described(arguments, keywords)
        plan = laid_out(self._op, call, plain_plan(self._op, call, arguments))
        return self._returned(plan(arguments, None))

    def _fake(self, *given: Any, **keywords: Any) -> Any:
        arguments = self._arguments(given, keywords)
        call, device = self._described(arguments, keywords), arguments[self._op.lead].device
        results = tuple(
            torch.empty_strided(shape, t.strides(shape), dtype=DTYPES[t.dtype].torch, device=device)
            for t, shape in zip(self._op.outputs(call.workload), call.result_shapes, strict=True)
        )
        return self._returned(results[0] if len(results) == 1 else results)

    def _arguments(self, given: Sequence[Any], keywords: dict[str, Any]) -> list[Any]:
        """All of the operator's, with a packed weight made whole from its keyword."""
        names = self._op.arguments
        arguments = [*given, *self._defaults[len(given) : len(names)]]
        if packing := keywords.pop("packing", None):
            at, kind = names.index(self._op.packable[0]), _WEIGHTS.get(packing.partition(" ")[0])
            if kind is None:
                raise ValueError(f"packing is {packing!r}; it must be a packed weight's `packing`")
            arguments[at] = kind.around(arguments[at], packing)
        return arguments

    def _described(self, arguments: Arguments, keywords: Mapping[str, Any]) -> Call:
        check_tensors(self._op, arguments, None, meta=True)
        return self._op.describe(arguments, keywords)

    def _returned(self, results: Any) -> Any:
        if not self._returns_list:
            return results
        return [results] if isinstance(results, Tensor) else list(results)


for _op in OPERATORS.values():
    _Custom(_op)
