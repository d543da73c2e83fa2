"""A static cache counts its tokens in a tensor for each layer. One kernel can advance them all."""

import operator
from collections import defaultdict

import torch
from torch.fx import Node

from tuner.frontend.graph.context import Context
from tuner.frontend.graph.values import aten, is_call, shape_of, value_of


def join_counters(context: Context) -> None:
    editor, by_step = context.editor, defaultdict[object, list[Node]](list)
    stores = editor.graph.find_nodes(op="call_function", target=aten.copy_.default)
    for store in stores:
        counter, total = store.args[:2]
        if not is_call(total, aten.add.Tensor) or total.kwargs or len(total.users) > 1:
            continue
        value, step = value_of(counter), total.args[1]
        is_counter = total.args[0] is counter and shape_of(counter) in ((), (1,))
        if is_counter and type(step) is int and value.dtype == torch.int64 and value.is_cuda:
            by_step[value.device, step].append(total)
    for totals in (totals for totals in by_step.values() if totals[1:]):
        counters = [total.args[0] for total in totals]
        sums = editor.add(aten._foreach_add.Scalar, counters, totals[0].args[1])
        stores[0].prepend(sums)  # after all that reads them, so that it can work in place
        editor.replace(
            totals, [editor.add(operator.getitem, sums, at) for at in range(len(totals))]
        )
