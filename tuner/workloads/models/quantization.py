"""What a checkpoint's `quantization_config` makes of each linear layer."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tuner.ops.gemm.options import BLOCK
from tuner.ops.weights.sparse.patterns import DENSE
from tuner.workloads.models.architectures import Linear
from tuner.workloads.models.configs import Config

_LAYOUTS = {
    "tensor": "tensor", "token": "row", "channel": "row", "group": "block", "block": "block",
}  # fmt: skip
_IGNORING = ("ignore", "ignored_layers", "modules_to_not_convert")


class UnsupportedError(ValueError):
    """There are no kernels for the checkpoint as it is."""


@dataclass(frozen=True)
class Scheme:
    dtype: str | None = None  # or else the model's own
    options: Mapping[str, str] = field(default_factory=dict)  # of the GEMM
    static: bool = False  # whether x's scale is given
    sparsity: str = DENSE


@dataclass(frozen=True)
class Quantization:
    scheme: Scheme = Scheme()
    ignored: Sequence[str] = ()  # modules, or `re:` and a pattern

    def schemes(self, layer: Linear, depth: int) -> list[Scheme]:
        """List a layer's schemes, of which there are two if it is quantised only at some depths."""
        if self.scheme == Scheme() or not layer.paths:
            return [Scheme()]
        kept = {self._ignores(path.format(at)) for path in layer.paths for at in range(depth)}
        return [Scheme() if each else self.scheme for each in sorted(kept)]

    def _ignores(self, path: str) -> bool:
        paths = path, f"language_model.{path}", path.replace("model.", "model.language_model.", 1)
        return any(
            re.match(entry[3:], each) if entry.startswith("re:") else f".{entry}." in f".{each}."
            for entry in self.ignored
            for each in paths
        )


def quantization(config: Config) -> Quantization:
    given = config.either("quantization_config", "compression_config")
    if not given:
        return Quantization()
    try:
        ignored = [str(entry) for name in _IGNORING for entry in given.get(name) or ()]
        for entry in ignored:
            re.compile(entry[3:] if entry.startswith("re:") else "")
        method = str(given.get("quant_method")).lower().replace("_", "-")
        if method == "compressed-tensors":
            return Quantization(_compressed(given), ignored)
        return Quantization(_fp8(given, method), [*ignored, "lm_head"])
    except UnsupportedError as error:
        raise UnsupportedError(
            f"{config.name}: there are no kernels for its quantization_config ({error});"
            " give --dtype to tune its shapes in another type"
        ) from None
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise ValueError(f"{config.name}: its quantization_config is damaged: {error!r}") from None


def _scales(x: str, w: str) -> dict[str, str]:
    return {"x_scale": x, "w_scale": w}


def _fp8(given: Mapping[str, Any], method: str) -> Scheme:
    if method == "fbgemm-fp8":
        return Scheme("fp8", _scales("row", "row"))
    if method != "fp8":
        raise UnsupportedError(f"quant_method {given.get('quant_method')}")
    if block := given.get("weight_block_size"):
        if block != [BLOCK, BLOCK]:
            raise UnsupportedError(f"blocks of {block}")
        return Scheme("fp8", _scales("block", "block"))
    static = given.get("activation_scheme") == "static"
    return Scheme("fp8", _scales("tensor" if static else "row", "tensor"), static)


def _compressed(given: Mapping[str, Any]) -> Scheme:
    structure = (given.get("sparsity_config") or {}).get("sparsity_structure")
    sparsity = "2:4" if structure == "2:4" else DENSE
    groups = [_group(g, sparsity) for g in (given.get("config_groups") or {}).values()]
    first, *others = groups or [Scheme(sparsity=sparsity)]
    if any(other != first for other in others):
        raise UnsupportedError("config_groups that differ")
    return first


def _group(group: Mapping[str, Any], sparsity: str) -> Scheme:
    w, x = group["weights"], group.get("input_activations")
    if not x or {w["num_bits"], x["num_bits"]} != {8} or w["type"] != x["type"]:
        raise UnsupportedError(f"W{w['num_bits']}A{x['num_bits'] if x else 16}")
    if not (w.get("symmetric", True) and x.get("symmetric", True)):
        raise UnsupportedError("zero points")
    layouts = [_LAYOUTS.get(side["strategy"]) for side in (x, w)]
    blocks = w["type"], w.get("block_structure"), x.get("group_size")
    if None in layouts or ("block" in layouts and blocks != ("float", [BLOCK, BLOCK], BLOCK)):
        raise UnsupportedError(f"{w['type']} scales by {w['strategy']} and by {x['strategy']}")
    dtype = "fp8" if w["type"] == "float" else "int8"
    return Scheme(dtype, _scales(*map(str, layouts)), not x.get("dynamic"), sparsity)
