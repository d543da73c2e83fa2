from collections import Counter

import pytest
import torch

from tuner.patching import layers
from tuner.patching.attention import calls as attention_calls, interface as attention, ragged


@pytest.fixture(autouse=True)
def _inference(monkeypatch):
    monkeypatch.setenv("TUNER_ON_MISS", "ignore")
    with torch.no_grad():
        yield
    torch.compiler.reset()


@pytest.fixture
def calls(monkeypatch):
    """How often patched modules have called each operator."""
    counts = Counter()

    def count(module, name):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, **k: counts.update([name]) or real(*a, **k))

    for name in ("gemm", "rms_norm", "layer_norm", "swiglu", "gelu"):
        count(layers, name)
    count(attention_calls, "attention")
    count(ragged, "paged_attention")
    return counts


@pytest.fixture
def fallbacks(monkeypatch):
    """The calls that patched attention modules have left to SDPA."""
    attention.Mark(None)  # registers ours, in place of the function that is replaced below
    left, sdpa = [], attention.sdpa_attention_forward

    def counted(module, *args, **given):
        if hasattr(module, attention.ATTENTION_MARK):
            left.append(module)
        return sdpa(module, *args, **given)

    monkeypatch.setattr(attention, "sdpa_attention_forward", counted)
    return left
