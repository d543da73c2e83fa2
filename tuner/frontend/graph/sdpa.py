"""torch's attention as an op of our own, before tracing turns it into one device's kernel."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn.functional import scaled_dot_product_attention

from tuner.frontend.graph.values import is_dense
from tuner.ops import OPERATORS
from tuner.ops.attention.op import MOST_DIM
from tuner.ops.core.dtypes import FLOATS, find_dtype
from tuner.ops.core.inductor_internals import expression, hint
from tuner.runtime.dispatch import DISPATCHER

_NAMES = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")
_LIBRARY = torch.library.Library("tuner", "FRAGMENT")


def _by_tokens(q: Tensor, *others: Any) -> Tensor:
    """A result of q's shape that lies as [batch, queries, heads, dim], as the next layer needs."""
    batch, heads, queries, dim = q.shape
    return q.new_empty(batch, queries, heads, dim).transpose(1, 2)


def _sdpa(
    q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None, causal: bool
) -> Tensor:
    is_grouped = q.shape[1] != k.shape[1]
    result = scaled_dot_product_attention(
        q, k, v, mask, 0.0, causal, scale=scale, enable_gqa=is_grouped
    )
    return result.transpose(1, 2).contiguous().transpose(1, 2)


def _attend(q: Tensor, *others: Any) -> Tensor:
    *tensors, causal, window = others
    options = ("causal", causal), ("window", window)
    out: Tensor = DISPATCHER.call(OPERATORS["attention"], (q, *tensors), _by_tokens(q), options)
    return out


def _defined(name: str, function: Any, more: str) -> Any:
    _LIBRARY.define(f"{name}(Tensor q, Tensor k, Tensor v, float scale, {more}) -> Tensor")
    _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"tuner::{name}", _by_tokens, lib=_LIBRARY)
    return getattr(torch.ops.tuner, name).default


SDPA = _defined("_sdpa", _sdpa, "Tensor? mask, bool causal")  # it runs on torch, if it stays
ATTEND = _defined(
    "_attend", _attend,
    "Tensor? kv_starts, Tensor? kv_lens, Tensor? key_mask, bool causal, int? window",
)  # fmt: skip


def mark_attention(module: GraphModule) -> None:
    """In the graph that Dynamo gives, replace each call that `tuner.attention` may stand for."""
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=scaled_dot_product_attention):
        given = dict(zip(_NAMES, node.args, strict=False)) | dict(node.kwargs)
        if not _is_plain(node, given):
            continue
        q, result = given["query"], _example(node)
        scale = given.get("scale") or int(_example(q).shape[3]) ** -0.5
        mask, causal = given.get("attn_mask"), given.get("is_causal", False)
        with graph.inserting_before(node):
            new = graph.call_function(SDPA, (q, given["key"], given["value"], scale, mask, causal))
            new.meta = dict(node.meta)
            if not _lies_by_tokens(result):  # a view of it may rely on its strides
                new = graph.call_method("contiguous", (new,))
                new.meta = dict(node.meta)
        node.replace_all_uses_with(new)
        graph.erase_node(node)
    module.recompile()


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def _lies_by_tokens(tensor: Tensor) -> bool:
    return is_dense(tensor, (0, 2, 1, 3))


def _is_plain(node: Node, given: dict[str, Any]) -> bool:
    result, mask, scale = _example(node), _example(given.get("attn_mask")), given.get("scale")
    tensors = [_example(given[name]) for name in _NAMES[:3]]
    if not all(t.dim() == 4 and t.dtype == result.dtype and not t.is_nested for t in tensors):
        return False
    if not all(hasattr(t, "fake_mode") and all(map(hint, t.shape)) for t in tensors):
        return False
    for tensor in tensors:  # a kernel is built for its heads, so a guard makes them constants
        int(tensor.shape[1]), int(tensor.shape[3])
    # A growing cache has a symbol for each tensor's length. Comparing them makes them one.
    lengths = [tensors[2].shape[2], *(mask.shape[-1:] if mask is not None else ())]
    if not all(hint(own) == 1 or (hint(own) and own == tensors[1].shape[2]) for own in lengths):
        return False
    q, k, v = ([*map(expression, t.shape)] for t in tensors)
    return bool(
        find_dtype(result.dtype) in FLOATS
        and result.device.type in ("cpu", "cuda")
        and (k == v and (q[0], q[3]) == (k[0], k[3]))
        and q[3] <= MOST_DIM
        and q[1] % k[1] == 0
        and not given.get("dropout_p")
        and isinstance(given.get("is_causal", False), bool)
        and (scale is None or (isinstance(scale, float) and 2.0**-100 < scale < 2.0**100))
        and (mask is None or (mask.dtype == torch.bool and (1, 1, 1, *mask.shape)[-3] == 1))
        and (_lies_by_tokens(result) or is_dense(result, range(4)))
    )
