"""A model's own experts, and how they become a `tuner.nn.Experts` with other weights."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tuner.nn import Experts
from tuner.patching.conditions import PLAIN
from tuner.patching.experts import Llama4Experts, TunedExperts, TunedLlama4Moe, weight_names
from tuner.patching.forwards import Facts, tuned_forward_of

Held = tuple[Any, Tensor | None]  # a weight [E, N, K], and any scale


@dataclass(frozen=True)
class StockExperts:
    module: Any
    facts: Facts  # as `TunedExperts` has them
    kind: type[Experts] = Experts

    @property
    def transposed(self) -> bool:
        return bool(getattr(self.module, "is_transposed", self.kind is Llama4Experts))

    @property
    def parameters(self) -> list[Any]:
        return [self.module._parameters.get(name) for name in weight_names(self.module)]

    @property
    def weights(self) -> list[Tensor]:
        """Both, as [E, N, K]."""
        return [w.detach().mT if self.transposed else w.detach() for w in self.parameters]

    def prepared(self, first: Held, second: Held) -> Callable[[], None]:
        """Check other weights now, and return what makes the module hold those.

        It stays the same object, so its hooks and all that refers to it still hold.
        """
        module, (activation, limit, interleaved, *_) = self.module, self.facts
        biases = [getattr(module, f"{name}_bias", None) for name in weight_names(module)]
        new = self.kind(
            first[0], second[0], activation, gate_up_bias=biases[0], down_bias=biases[1],
            gate_up_scale=first[1], down_scale=second[1], limit=limit or None,
            interleaved=interleaved,
        )  # fmt: skip

        def change() -> None:
            if forward := tuned_forward_of(module):
                forward.remove()
            taken = "_parameters", "_buffers", "_modules", "activation", "limit", "interleaved"
            vars(module).update({name: vars(new)[name] for name in taken})
            module.__class__ = self.kind

        return change


def stock_experts(modules: Mapping[str, Any]) -> Iterator[tuple[str, StockExperts | str]]:
    """Each module of experts by its name, or the reason why its weights must stay as they are."""
    for name, module in modules.items():
        if TunedExperts.resembles(module):
            facts = TunedExperts(module).now_for(module)
            yield name, _checked(StockExperts(module, facts)) if facts else TunedExperts.refusal
        elif TunedLlama4Moe.resembles(module) and not isinstance(module.experts, Experts):
            facts = TunedLlama4Moe(module).now_for(module)
            own = facts and _checked(StockExperts(module.experts, facts, Llama4Experts))
            yield f"{name}.experts".lstrip("."), own or TunedLlama4Moe.refusal


def _checked(own: StockExperts) -> StockExperts | str:
    if vars(own.module).get("forward") is not tuned_forward_of(own.module):
        return "its forward is overridden"
    is_plain = all(type(w) in PLAIN and w.dim() == 3 for w in own.parameters)
    return own if is_plain else "its weights are no plain parameters"
