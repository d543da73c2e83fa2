"""A product with int4 weights against Humming, from the package `humming-kernels`."""

from collections.abc import Sequence
from functools import partial
from importlib import import_module

import torch
from torch import Tensor

from tools.benchmark import winners
from tools.benchmark.results import LATE, Result
from tuner.measure.operands import Operands
from tuner.ops import Workload
from tuner.search.session import Session


def layer_for(n: int, k: int) -> torch.nn.Module:
    """A layer of random weights, whose kernels are compiled."""
    scheme = {"dtype": "int4", "group_size": 128}
    layer: torch.nn.Module = import_module("humming.layer").HummingLayer(
        shape_n=n, shape_k=k, weight_config=scheme, torch_dtype=torch.bfloat16
    )
    floats = torch.randn((n, k), dtype=torch.bfloat16, device="cuda") * k**-0.5
    layer.cuda().load_from_unquantized(floats)  # type: ignore[operator]
    layer.transform()  # type: ignore[operator]
    layer(floats[:1])
    return layer


def _race(session: Session, workload: Workload) -> Result:
    data, (_, n, k) = Operands(workload, session.device, seed=0), workload.shape.values()
    kernels, layer = winners.checked(session, data, {}, LATE), layer_for(n, k)
    copies = {
        id(own[1]): {name: tensor.clone() for name, tensor in layer.named_parameters()}
        for own in data.rotation
    }

    def peer(own: Sequence[Tensor]) -> object:
        return torch.func.functional_call(layer, copies[id(own[1])], own[0])

    return winners.race(session, data, winners.launches(kernels), {"Humming": peer})


tune = partial(winners.tune, _race, "cuda")
