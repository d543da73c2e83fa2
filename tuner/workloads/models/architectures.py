"""The layers of the model families that are known here, as one rank of `tp` runs them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from tuner.workloads.models.configs import Config

_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu": "none"}
_ACTIVATIONS |= dict.fromkeys(("gelu_new", "gelu_pytorch_tanh"), "tanh")


@dataclass(frozen=True)
class Linear:
    name: str  # as --layers takes it
    n: int
    k: int
    bias: bool
    paths: tuple[str, ...]  # of its modules in a checkpoint, with {} for the layer's number
    share: Fraction = Fraction(1)  # of the tokens, that one such layer sees on average


@dataclass(frozen=True)
class Architecture:
    """Describes a model. Beyond `linears`, a zero or empty field is absent or unknown."""

    depth: int
    linears: list[Linear]
    hidden: int = 0
    head_norms: bool = False
    heads: tuple[int, int, int] | None = None  # of queries, of keys, and their size
    windows: tuple[int | None, ...] = ()  # of each kind of attention that we have kernels for
    activation: str = ""  # silu, or gelu's approximation
    gating: tuple[int, int, bool] | None = None  # experts, those chosen, and renormalisation
    positions: float = math.inf  # the longest sequence, if the config says


@dataclass(frozen=True)
class Family:
    """Holds what a family's classes fix, and those of their defaults that real files rely on."""

    implied: Mapping[str, Any] = field(default_factory=dict)
    qkv_bias: str | bool = "attention_bias"  # a field, or the fact
    o_bias: str | bool = "attention_bias"
    mlp_bias: str | bool = False
    head_norms: bool = False
    windows: str = "none"  # "all" of the layers if there is a window, "switched", or "mixed"
    experts: bool = False


_DERIVED = {"head_dim": None}  # the hidden size over the heads
_LLAMA = Family({**_DERIVED, "num_key_value_heads": None, "mlp_bias": False}, mlp_bias="mlp_bias")
_GELU = {"hidden_activation": "gelu_pytorch_tanh"}
FAMILIES = {
    "llama": _LLAMA,
    "granite": _LLAMA,
    "mistral": Family(_DERIVED, False, False, windows="all"),
    "mixtral": Family(
        {**_DERIVED, "norm_topk_prob": True}, False, False, windows="all", experts=True
    ),
    "phi3": Family(_DERIVED, False, False, windows="all"),
    **dict.fromkeys(
        ("qwen2", "qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text"),
        Family(_DERIVED, True, False, windows="switched"),
    ),
    "qwen2_moe": Family(
        {**_DERIVED, "qkv_bias": True}, "qkv_bias", False, windows="switched", experts=True
    ),
    **dict.fromkeys(("qwen3", "qwen3_vl_text"), Family(head_norms=True, windows="switched")),
    "qwen3_moe": Family(_DERIVED, head_norms=True, windows="switched", experts=True),
    "gemma": Family(_GELU),
    "gemma2": Family(_GELU, windows="mixed"),
    "gemma3_text": Family(
        {**_GELU, "attn_logit_softcapping": None}, head_norms=True, windows="mixed"
    ),
}  # fmt: skip
_IMPLIED = {
    "attention_bias": False, "hidden_act": "silu", "use_sliding_window": False,
    "mlp_only_layers": None, "decoder_sparse_step": 1,
}  # fmt: skip
_MOST_LAYERS = 10_000


def architecture(config: Config, tp: int) -> Architecture:
    family = FAMILIES[config.model_type]
    config.implied = {**_IMPLIED, **family.implied}
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", otherwise=heads)
    dim = config.size("head_dim", otherwise=hidden // heads)
    if (depth := config.size("num_hidden_layers")) > _MOST_LAYERS:
        raise ValueError(f"{config.name} has {depth:,} layers; the most is {_MOST_LAYERS:,}")
    # With more ranks than key heads, each rank has a copy of one.
    own_kv = 1 if tp % kv_heads == 0 else _shard(config, "num_key_value_heads", kv_heads, tp)
    own = _shard(config, "num_attention_heads", heads, tp)
    qkv_bias, o_bias, mlp_bias = (
        config.flag(bias) if isinstance(bias, str) else bias
        for bias in (family.qkv_bias, family.o_bias, family.mlp_bias)
    )

    def attention(name: str, n: int, k: int, bias: bool) -> Linear:
        return Linear(name, n, k, bias, (f"model.layers.{{}}.self_attn.{name[0]}_proj",))

    def mlp(field: str, path: str, share: Fraction = Fraction(1)) -> Iterator[Linear]:
        width = _shard(config, field, config.size(field), tp)
        sizes = (2 * width, hidden), (hidden, width), (width, hidden), (width, hidden)
        for name, size in zip(("gate_up", "down", "gate", "up"), sizes, strict=True):
            module = f"model.layers.{{}}.{path}.{name.removesuffix('_up')}_proj"
            yield Linear(name, *size, mlp_bias, (module,), share)

    linears = [
        attention("qkv", (own + 2 * own_kv) * dim, hidden, qkv_bias),
        attention("o", hidden, own * dim, o_bias),
    ]
    gating = None
    if (
        not family.experts
        or config.get("mlp_only_layers")
        or config.size("decoder_sparse_step") > 1
    ):
        linears += mlp("intermediate_size", "mlp")
    if family.experts:
        count = config.size("num_experts", "num_local_experts")
        chosen = config.size("num_experts_per_tok")
        gating = count, chosen, config.flag("norm_topk_prob")
        width = "intermediate_size" if config.model_type == "mixtral" else "moe_intermediate_size"
        linears += mlp(width, "mlp.experts.0", Fraction(chosen, count))
        linears.append(Linear("router", count, hidden, False, ()))
    if config.model_type == "qwen2_moe":
        linears += mlp("shared_expert_intermediate_size", "mlp.shared_expert")
        linears.append(Linear("router", 1, hidden, False, ()))
    linears += [
        attention("q", own * dim, hidden, qkv_bias),
        *(attention(name, own_kv * dim, hidden, qkv_bias) for name in "kv"),
        Linear("lm_head", -(-config.size("vocab_size") // tp), hidden, False, ("lm_head",)),
    ]
    return Architecture(
        depth, linears, hidden, family.head_norms, (own, own_kv, dim), _windows(config, family),
        _activation(config, family), gating, _positions(config),
    )  # fmt: skip


def _positions(config: Config) -> float:
    """Scaled rotary embeddings reach further than the config's own figure."""
    scaling = config.either("rope_scaling", "rope_parameters") or {}
    stated = config.either("max_position_embeddings")
    return stated if type(stated) is int and "factor" not in str(scaling) else math.inf


def _activation(config: Config, family: Family) -> str:
    """Gemma's early files leave theirs null."""
    usual = family.implied.get("hidden_activation")
    name = (config.get("hidden_activation") or usual) if usual else config.get("hidden_act")
    return _ACTIVATIONS.get(str(name).strip().lower(), "")


def _shard(config: Config, name: str, size: int, tp: int) -> int:
    if size % tp:
        raise ValueError(f"{config.name}: {name} is {size}, which --tp {tp} does not divide")
    return size // tp


def _windows(config: Config, family: Family) -> tuple[int | None, ...]:
    if family.windows == "mixed" and config.get("attn_logit_softcapping") is not None:
        return ()
    switched_off = family.windows == "switched" and not config.flag("use_sliding_window")
    if family.windows == "none" or switched_off or not config.get("sliding_window"):
        return (None,)
    window = config.size("sliding_window")
    return (window,) if family.windows == "all" else (None, window)
