"""What a checkpoint's `quantization_config` makes of each linear layer."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

from tuner.checkpoints.configs import quantization_of
from tuner.ops.core.dtypes import FLOATS, find_dtype
from tuner.ops.gemm.options import BLOCK
from tuner.ops.weights.lowbit.format import FP4_GROUPS, X_DTYPES, stored_group
from tuner.ops.weights.sparse.patterns import DENSE

_LINEAR = "Linear"
_IGNORING = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules")
_W_SCALES = {"tensor": "tensor", "channel": "row", "group": "row", "tensor_group": "row"}


class UnsupportedError(ValueError):
    """There are no kernels for the checkpoint as it is."""


@dataclass(frozen=True)
class Scheme:
    """How a layer is stored and multiplied. With neither `dtype` nor `codes`, it has floats."""

    dtype: str | None = None  # of w, and of x once that is quantised too
    layout: str = ""  # whose names and packing its tensors have
    w_scale: str = ""  # what shares a scale, as the GEMM's option says it
    static: bool = False  # whether x's scale is given
    codes: str | None = None  # of a low-bit w, for an x that stays in floats
    span: int = -1  # columns that share one of their scales, or -1 for all
    zero_points: bool = False
    sparsity: str = DENSE

    def __post_init__(self) -> None:
        if type(self.span) is not int or (self.span != -1 and (self.span < 1 or self.span % 16)):
            raise UnsupportedError(f"groups of {self.span!r}")
        if self.zero_points and self.codes != "int4":
            raise UnsupportedError(f"zero points in {self.codes or self.dtype}")
        if self.span != FP4_GROUPS.get(str(self.codes), self.span):
            raise UnsupportedError(f"{self.codes} in groups of {self.span}")

    @property
    def options(self) -> dict[str, object]:
        """Those of the layer's GEMM."""
        if self.codes:
            grouping = {"group_size": stored_group(self.span), "zero_points": self.zero_points}
            return {"w_dtype": self.codes, **grouping}
        x_scale = "block" if self.w_scale == "block" else "tensor" if self.static else "row"
        return {"x_scale": x_scale, "w_scale": self.w_scale} if self.w_scale else {}

    def groups(self, k: int) -> int:
        """In each row."""
        return 1 if self.span == -1 else math.ceil(k / self.span)

    def scale_shape(self, n: int, k: int) -> tuple[int, int]:
        blocks = math.ceil(n / BLOCK), math.ceil(k / BLOCK)
        return {"tensor": (1, 1), "row": (n, self.groups(k))}.get(self.w_scale, blocks)

    def sparse(self) -> "Scheme":
        """Low-bit weights have no sparse kernels, so their zeros are multiplied."""
        return self if self.codes else replace(self, sparsity="2:4")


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

    @property
    def is_stated(self) -> bool:
        return bool(self.schemes or self.ignored or self.sparse.targets)

    @property
    def floats(self) -> tuple[str, ...]:
        """The types that the model can run in."""
        codes = {scheme.codes for scheme in self.schemes.values()} - {None}
        if "mxfp4" in codes:
            return X_DTYPES[:1]
        return X_DTYPES if codes or self.sparse.targets else FLOATS

    def scheme_of(self, path: str) -> Scheme:
        target = Layers([*self.schemes], self.ignored).target_of(path)
        scheme = self.schemes[target] if target else Scheme()
        return scheme.sparse() if self.sparse.target_of(path) else scheme

    def scheme_for(self, dtype: str) -> Scheme:
        """A type that is asked for keeps the scales and pattern that the checkpoint has for it."""
        for scheme in self.schemes.values():
            if scheme.dtype == find_dtype(dtype):
                return scheme.sparse() if self.sparse.targets else scheme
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
        ignored += _excluded(given.get("dynamic") or {}) + ["lm_head"] * (not given.get("lm_head"))
        return Quantization({_LINEAR: _only_scheme(given, method)}, ignored)
    except UnsupportedError as error:
        raise UnsupportedError(
            f"{name}: there are no kernels for its quantization_config ({error})"
        ) from None
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise ValueError(f"{name}: its quantization_config is damaged: {error!r}") from None


def _whole(value: Any) -> Any:
    """A whole number that is written as text, or with a point. Anything else is left as it is."""
    return int(float(value)) if re.fullmatch(r"-?[0-9]+(\.0*)?", str(value)) else value


def _entries(given: Mapping[str, Any], key: str) -> list[str]:
    entries = given.get(key) or ()
    return [entries] if isinstance(entries, str) else [*map(str, entries)]


def _excluded(overrides: Mapping[str, Any]) -> list[str]:
    """GPTQModel's `dynamic` maps patterns to other settings, or with `-:` to none."""
    if other := next((entry for entry in overrides if not entry.startswith("-:")), None):
        raise UnsupportedError(f"other settings for {other}")
    return [f"re:{entry[2:]}" for entry in overrides]


def _only_scheme(given: Mapping[str, Any], method: str) -> Scheme:
    if algorithm := str(given.get("quant_algo") or "").lower():  # ModelOpt's
        if algorithm == "nvfp4":
            return Scheme(
                layout="modelopt", codes="nvfp4", span=_whole(given.get("group_size") or 16)
            )
        if algorithm != "fp8":
            raise UnsupportedError(f"quant_algo {given['quant_algo']}")
        return Scheme("fp8", "modelopt", "tensor", static=True)
    if method == "fbgemm-fp8":
        return Scheme("fp8", method, "row")
    if method == "fp8":
        if (block := given.get("weight_block_size")) and block != [BLOCK, BLOCK]:
            raise UnsupportedError(f"blocks of {block}")
        is_static = given.get("activation_scheme") == "static" and not block
        return Scheme("fp8", method, "block" if block else "tensor", is_static)
    if method == "mxfp4":
        return Scheme(layout=method, codes=method, span=FP4_GROUPS[method])
    if method not in ("awq", "gptq"):
        raise UnsupportedError(f"quant_method {given.get('quant_method')}")
    bits = _whole(given.get("bits", given.get("w_bit")))
    span = _whole(given.get("group_size", given.get("q_group_size", 128)))
    keys = ("version",) if method == "awq" else ("checkpoint_format", "format")
    layout = next((str(given[key]).lower() for key in keys if given.get(key)), method)
    layout = "marlin" if given.get("is_marlin_format") else "awq" if layout == "gemm" else layout
    if layout not in (method, "gptq_v2") or bits not in (4, 8):
        raise UnsupportedError(f"{method} with {bits} bits in the layout {layout}")
    zero_points = method == "awq" or not given.get("sym", True)
    return Scheme(layout=layout, codes=f"int{bits}", span=span, zero_points=zero_points)


def _compressed(given: Mapping[str, Any], ignored: Sequence[str]) -> Quantization:
    if given.get("transform_config"):
        raise UnsupportedError("the rotations of a transform_config")
    if "marlin" in str(given.get("format")):
        raise UnsupportedError(f"the format {given['format']}")
    schemes = {
        target: _group(group)
        for group in (given.get("config_groups") or {}).values()
        for target in _entries(group, "targets") or [_LINEAR]
        if target == _LINEAR or not target[:1].isupper()  # another class, such as Embedding
    }
    sparsity, sparse = given.get("sparsity_config") or {}, Layers()
    if sparsity.get("format") == "sparse-bitmask":
        raise UnsupportedError("the format sparse-bitmask")
    if sparsity.get("sparsity_structure") == "2:4":
        own = ignored if sparsity.get("ignore") is None else _entries(sparsity, "ignore")
        sparse = Layers(_entries(sparsity, "targets") or [_LINEAR], own)
    return Quantization(schemes, ignored, sparse)


def _group(group: Mapping[str, Any]) -> Scheme:
    """x stays in floats beside an fp4 weight, since Hopper cannot multiply those as they are."""
    w, x = group["weights"], group.get("input_activations")
    kind = {"float": "fp"}.get(w["type"], w["type"]) + str(_whole(w["num_bits"]))
    strategy, span = w["strategy"], _whole(w.get("group_size")) if "group" in w["strategy"] else -1
    w_scale, zero_points = _W_SCALES.get(strategy, "block"), not w.get("symmetric", True)
    if w_scale == "block" and (kind, w.get("block_structure")) != ("fp8", [BLOCK, BLOCK]):
        raise UnsupportedError(f"{kind} scales by {strategy} {w.get('block_structure')}")
    if kind == "fp4" or (not x and kind in ("int4", "int8", "fp8")):
        codes = kind if kind != "fp4" else "nvfp4" if strategy == "tensor_group" else "mxfp4"
        span = BLOCK if w_scale == "block" else span
        return Scheme(None, "compressed-tensors", w_scale, False, codes, span, zero_points)
    if not x or kind not in ("fp8", "int8") or (x["type"], _whole(x["num_bits"])) != (w["type"], 8):
        raise UnsupportedError(f"{kind} weights and {x['num_bits'] if x else 16}-bit activations")
    if not x.get("symmetric", True):
        raise UnsupportedError("zero points for activations")
    if span != -1:
        raise UnsupportedError(f"{kind} activations with weights in groups")
    is_static = not x.get("dynamic") and x["strategy"] == "tensor" and w_scale != "block"
    return Scheme(kind, "compressed-tensors", w_scale, is_static, zero_points=zero_points)
