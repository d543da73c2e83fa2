"""What a checkpoint's `quantization_config` makes of each linear layer."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from tuner.ops.gemm.options import BLOCK
from tuner.ops.weights.sparse.patterns import DENSE
from tuner.workloads.models.configs import quantization_of

_LAYOUTS = {
    "tensor": "tensor", "token": "row", "channel": "row", "group": "block", "block": "block",
}  # fmt: skip
_IGNORING = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules")


class UnsupportedError(ValueError):
    """There are no kernels for the checkpoint as it is."""


@dataclass(frozen=True)
class Scheme:
    dtype: str | None = None  # or else the model's own
    options: tuple[tuple[str, str], ...] = ()  # of the GEMM
    static: bool = False  # whether x's scale is given
    sparsity: str = DENSE


@dataclass(frozen=True)
class Quantization:
    scheme: Scheme = Scheme()
    ignored: Sequence[str] = ()  # modules, which may hold `*`, or `re:` and a pattern

    def scheme_of(self, path: str) -> Scheme:
        """Return the scheme of a module, which a checkpoint may name under `language_model`."""
        bare = path.replace("language_model.", "")
        nested = f"language_model.{bare}", bare.replace("model.", "model.language_model.", 1)
        is_ignored = any(
            re.match(entry[3:], each)
            if entry.startswith("re:")
            else fnmatchcase(f".{each}.", f"*.{entry}.*")
            for entry in self.ignored
            for each in {path, bare, *nested}
        )
        return Scheme() if is_ignored else self.scheme


def quantization(name: str, fields: Mapping[str, Any]) -> Quantization:
    given = quantization_of(fields)
    if not given:
        return Quantization()
    try:
        ignored = [str(entry) for key in _IGNORING for entry in given.get(key) or ()]
        if not given.get("config_groups"):  # it is only sparse
            ignored += map(str, (given.get("sparsity_config") or {}).get("ignore") or ())
        for entry in ignored:
            re.compile(entry[3:] if entry.startswith("re:") else "")
        method = str(given.get("quant_method")).lower().replace("_", "-")
        if method == "compressed-tensors":
            return Quantization(_compressed(given), ignored)
        return Quantization(_fp8(given, method), [*ignored, "lm_head"])
    except UnsupportedError as error:
        raise UnsupportedError(
            f"{name}: there are no kernels for its quantization_config ({error});"
            " give --dtype to tune its shapes in another type"
        ) from None
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise ValueError(f"{name}: its quantization_config is damaged: {error!r}") from None


def _scales(x: str, w: str) -> tuple[tuple[str, str], ...]:
    return ("x_scale", x), ("w_scale", w)


def _fp8(given: Mapping[str, Any], method: str) -> Scheme:
    if method == "fbgemm-fp8":
        return Scheme("fp8", _scales("row", "row"))
    if algorithm := given.get("quant_algo"):  # ModelOpt's
        if str(algorithm).lower() != "fp8":
            raise UnsupportedError(f"quant_algo {algorithm}")
        return Scheme("fp8", _scales("tensor", "tensor"), static=True)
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
