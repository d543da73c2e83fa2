"""What a checkpoint's `quantization_config` makes of each linear layer."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

from tuner.ops.core.dtypes import find_dtype
from tuner.ops.gemm.options import BLOCK
from tuner.ops.weights.sparse.patterns import DENSE
from tuner.workloads.models.configs import quantization_of

_LAYOUTS = {
    "tensor": "tensor", "token": "row", "channel": "row", "group": "block", "block": "block",
}  # fmt: skip
_LINEAR = "Linear"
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
class Layers:
    """Some of a model's linear layers, by their names or by `re:` and a pattern."""

    targets: Sequence[str] = ()  # which may also be `Linear`, for all of them
    ignored: Sequence[str] = ()  # which may also hold `*`, and cover the modules inside them

    def __post_init__(self) -> None:
        for entry in (*self.targets, *self.ignored):
            re.compile(entry[3:] if entry.startswith("re:") else "")

    def target_of(self, path: str) -> str | None:
        """As in compressed-tensors, a layer's name goes before a pattern, and that its class."""
        bare = path.replace("language_model.", "")  # a checkpoint may have it elsewhere
        nested = f"language_model.{bare}", bare.replace("model.", "model.language_model.", 1)
        names = {path, bare, *nested}
        if any(_covers(entry, name) for entry in self.ignored for name in names):
            return None
        patterns = sorted(entry for entry in self.targets if entry.startswith("re:"))
        found = (
            *(entry for entry in self.targets if entry in names),
            *(entry for entry in patterns for name in names if _covers(entry, name)),
            *{_LINEAR}.intersection(self.targets),
        )
        return found[0] if found else None


def _covers(entry: str, name: str) -> bool:
    if entry.startswith("re:"):
        return bool(re.match(entry[3:], name))
    return fnmatchcase(f".{name}.", f"*.{entry}.*")


@dataclass(frozen=True)
class Quantization:
    """A layer may be quantised, have the 2:4 pattern, or both."""

    schemes: Mapping[str, Scheme] = field(default_factory=dict)  # by target
    ignored: Sequence[str] = ()  # by those
    sparse: Layers = Layers()

    def __post_init__(self) -> None:
        self.scheme_of("")  # which refuses a bad pattern now

    def scheme_of(self, path: str) -> Scheme:
        target = Layers([*self.schemes], self.ignored).target_of(path)
        scheme = self.schemes[target] if target else Scheme()
        return replace(scheme, sparsity="2:4") if self.sparse.target_of(path) else scheme

    def scheme_for(self, dtype: str) -> Scheme:
        """A type that is asked for keeps the scales and pattern that the checkpoint has for it."""
        for scheme in self.schemes.values():
            if scheme.dtype == find_dtype(dtype):
                return replace(scheme, sparsity="2:4") if self.sparse.targets else scheme
        return Scheme(dtype)


def quantization(name: str, fields: Mapping[str, Any]) -> Quantization:
    given = quantization_of(fields)
    if not given:
        return Quantization()
    try:
        ignored = [entry for key in _IGNORING for entry in _entries(given, key)]
        method = str(given.get("quant_method")).lower().replace("_", "-")
        if method == "compressed-tensors":
            return _compressed(given, ignored)
        return Quantization({_LINEAR: _fp8(given, method)}, [*ignored, "lm_head"])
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


def _entries(given: Mapping[str, Any], key: str) -> list[str]:
    entries = given.get(key) or ()
    return [entries] if isinstance(entries, str) else [*map(str, entries)]


def _compressed(given: Mapping[str, Any], ignored: Sequence[str]) -> Quantization:
    schemes = {
        target: _group(group)
        for group in (given.get("config_groups") or {}).values()
        for target in _entries(group, "targets") or [_LINEAR]
        if target == _LINEAR or not target[:1].isupper()  # another class, such as Embedding
    }
    sparsity, sparse = given.get("sparsity_config") or {}, Layers()
    if sparsity.get("sparsity_structure") == "2:4":
        own = ignored if sparsity.get("ignore") is None else _entries(sparsity, "ignore")
        sparse = Layers(_entries(sparsity, "targets") or [_LINEAR], own)
    return Quantization(schemes, ignored, sparse)


def _group(group: Mapping[str, Any]) -> Scheme:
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
    return Scheme(dtype, _scales(*map(str, layouts)), not x.get("dynamic"))
