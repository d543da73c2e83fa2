"""A layer of experts whose weights may be quantised or 2:4."""

from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor, nn

from tuner.api.operators import moe
from tuner.nn.holder import Holder
from tuner.ops import OPERATORS
from tuner.ops.weights.experts import ExpertsWeight
from tuner.runtime.arguments import as_number, check_tensors


class Projection(Holder):
    """It holds one of each expert's two matrices, with any biases and scales."""

    bias: Tensor | None

    def __init__(
        self, weight: Tensor | ExpertsWeight, bias: Tensor | None, scale: Tensor | None
    ) -> None:
        super().__init__()
        self.hold(weight, bias, scale)

    def extra_repr(self) -> str:
        return f"bias={self.bias is not None}, weight={self.held()}"


class Experts(nn.Module):
    """`tuner.moe` on the tensors that it is given, which it does not copy."""

    def __init__(
        self,
        gate_up: Tensor | ExpertsWeight,
        down: Tensor | ExpertsWeight,
        activation: str = "silu",
        *,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        gate_up_scale: Tensor | None = None,
        down_scale: Tensor | None = None,
        limit: float | None = None,
        interleaved: bool = False,
    ) -> None:
        super().__init__()
        self.activation, self.limit, self.interleaved = activation, limit, interleaved
        op, others = OPERATORS["moe"], (gate_up_bias, down_bias, gate_up_scale, down_scale)
        check_tensors(op, (None, gate_up, down, None, None, *others), None, meta=True)
        if limit is not None:
            as_number("limit", limit, positive=True)
        if gate_up.shape[-1:] != down.shape[1:2]:
            raise ValueError(
                f"gate_up is {[*gate_up.shape]} and down {[*down.shape]};"
                " they must be [E, 2I, H] and [E, H, I]"
            )
        # A call with no tokens shows whether the tensors and the settings fit each other.
        floats = gate_up_bias if gate_up_scale is not None else gate_up
        dtype = getattr(floats, "dtype", torch.bfloat16)
        x = torch.empty((0, *gate_up.shape[-1:]), dtype=dtype, device="meta")
        given = x, gate_up, down, x[:, :1], x[:, :1].int(), *others
        op.describe(given, {"activation": activation, "limit": limit, "interleaved": interleaved})
        self.gate_up_proj = Projection(gate_up, gate_up_bias, gate_up_scale)
        self.down_proj = Projection(down, down_bias, down_scale)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """The arguments are those of transformers' experts, so the ids come before the weights."""
        x, first, second = hidden_states, self.gate_up_proj, self.down_proj
        floats = first.weight if first.weight_scale is None else first.bias
        if floats is not None and torch.is_autocast_enabled(x.device.type):
            x = x.to(floats.dtype)
        y = moe(
            x, first.weight, second.weight, top_k_weights, top_k_index, self.activation,
            gate_up_bias=first.bias, down_bias=second.bias,
            gate_up_scale=first.weight_scale, down_scale=second.weight_scale,
            limit=self.limit, interleaved=self.interleaved,
        )  # fmt: skip
        return y.to(hidden_states.dtype)

    def _save_to_state_dict(self, *given: Any, **named: Any) -> None:
        """transformers would load these tensors as unexpected ones, and draw random experts."""
        callers = ((f.f_globals.get("__name__"), f.f_code.co_name) for f, _ in walk_stack(None))
        if ("transformers.modeling_utils", "save_pretrained") in callers:
            raise ValueError(
                "save_pretrained cannot save converted experts; use torch.save(model.state_dict())"
            )
        super()._save_to_state_dict(*given, **named)

    def extra_repr(self) -> str:
        experts, hidden, inner = self.down_proj.weight.shape
        return f"{experts=}, {hidden=}, {inner=}, activation={self.activation!r}"
