from collections import Counter

import torch
import transformers

import tuner
from tools.model_speed import cache_keyword
from tuner.frontend.graph.backend import BACKEND

SIZES = {
    "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 32, "vocab_size": 96, "pad_token_id": 0,
    "eos_token_id": None, "bos_token_id": None,
}  # fmt: skip


def fused(function, **options):
    return torch.compile(function, backend=BACKEND, fullgraph=True, **options)


def calls():
    """How often the last graph calls each operator."""
    counts = Counter()
    for (_, workload), count in tuner.fusions()[-1].calls.items():
        counts[workload.op] += count
    return dict(counts)


def options_of(op):
    return [w.options for _, w in tuner.fusions()[-1].calls if w.op == op]


def assert_same(function, *inputs, **options):
    expected = function(*inputs)
    torch.testing.assert_close(fused(function, **options)(*inputs), expected, rtol=1e-4, atol=1e-4)


def build(kind, device="cpu", dtype=torch.float32, **fields):
    """Every parameter is random, so that a norm's weight or a bias that is lost shows."""
    config = transformers.AutoConfig.for_model(kind, **SIZES | fields)
    family = transformers.AutoModel if kind == "bert" else transformers.AutoModelForCausalLM
    model = family.from_config(config, dtype=dtype).eval().to(device)
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.2 if parameter.dim() == 1 else 0.03)
    return model


def stepped(model, forward, new, cache=None, padded=False):
    """The logits of the last `new` of 21 tokens, and then any cache's keys and values."""
    ids = torch.randint(96, (3, 21), generator=torch.Generator().manual_seed(0)).to(model.device)
    mask = torch.ones_like(ids)
    mask[1, :4] = mask[2, 7] = 0
    given = {"attention_mask": mask} if padded else {}
    if cache is None:
        return [forward(ids, **given)[0][:, 8:]]
    make = {"static": lambda config: transformers.StaticCache(config, 40)}
    cache = make.get(cache, transformers.DynamicCache)(config=model.config)
    held = {cache_keyword(model): cache}
    model(ids[:, :-new], **held, **{name: own[:, :-new] for name, own in given.items()})
    logits = forward(ids[:, -new:], **held, **given).logits
    return [logits, *(t for layer in cache.layers for t in (layer.keys, layer.values))]
