"""A real model's perplexity on a text, as it comes and compiled by our backend.

    python -m tools.perplexity TEXT --model HuggingFaceTB/SmolLM2-135M-Instruct

It decodes one token at a time, so that the kernels are those which generate text. It tunes what
the compiled model calls, and then allows no miss.
"""

import math
import os
from pathlib import Path
from typing import Annotated, Any

import torch
import transformers
import typer
from torch import Tensor

import tuner
from tools.model_speed import built, cache_keyword
from tools.running import run
from tuner.cli import flags, terminal
from tuner.frontend.graph.backend import BACKEND
from tuner.schedules.device import find_device


def perplexity(model: Any, forward: Any, ids: Tensor) -> float:
    """Of each token but the first two. The first makes the cache, in the stock model."""
    cache = {cache_keyword(model): transformers.StaticCache(model.config, ids.shape[1])}
    model(ids[:, :1], **cache)
    logits = [forward(own.clone(), **cache).logits[0] for own in ids[:, 1:-1].split(1, 1)]
    return math.exp(torch.nn.functional.cross_entropy(torch.cat(logits).float(), ids[0, 2:]))


def main(
    text: Annotated[Path, typer.Argument(help="A file in UTF-8.")],
    model: Annotated[str, typer.Option(help="A folder or a hub id.")],
    tokens: Annotated[int, typer.Option(min=3, help="The most that are read.")] = 512,
    dtype: str = "bf16",
    trials: Annotated[int | None, typer.Option(min=1, help="As in tuner search.")] = None,
    target: flags.Target = None,
) -> None:
    """Print the perplexity of the stock model, of the compiled one, and of the model in fp32."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    stock = built(model, dtype, find_device(target).target, tokens, pretrained=True)
    ids = torch.tensor([tokenizer.encode(text.read_text("utf-8-sig"))[:tokens]]).to(stock.device)
    if ids.shape[1] < 3:
        raise ValueError(f"{text} has fewer than 3 tokens")
    terminal.log_to_stderr()
    os.environ["TUNER_ON_MISS"] = "error"
    with torch.no_grad():
        print(f"stock     {perplexity(stock, stock, ids):.3f}")
        with tuner.autotune(trials):
            print(f"compiled  {perplexity(stock, torch.compile(stock, backend=BACKEND), ids):.3f}")
        print(f"fp32      {perplexity(stock.float(), stock, ids):.3f}")


if __name__ == "__main__":
    run(main)
