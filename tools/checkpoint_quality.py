"""Quantised checkpoints as we load them, beside transformers' loading with their makers' code.

    python -m tools.checkpoint_quality TEXT CHECKPOINT... --tokenizer MODEL

It tunes what each model calls, and then allows no miss.
"""

import math
import os
import time
from pathlib import Path
from typing import Annotated, Any

import torch
import transformers
import typer
from torch import Tensor

import tuner
from tools.model_speed import cache_keyword
from tools.running import run
from tuner.checkpoints.source import is_gguf
from tuner.cli import flags, terminal
from tuner.frontend.graph.backend import BACKEND
from tuner.reports.tables import formats
from tuner.reports.tables.formats import Column, Listing, Row
from tuner.schedules.device import find_device

_WINDOW, _NEW_TOKENS = 512, 128
_COLUMNS = (
    Column("checkpoint", "checkpoint"),
    *(Column(f"{side} perplexity", side, "{:.3f}") for side in ("our", "makers")),
    Column("difference", "difference", "{:+.2%}"),
    Column("tokens a second", "tokens_per_s", "{:.1f}"),
)


def perplexity(model: Any, windows: Tensor) -> float:
    losses = (model(ids[None], labels=ids[None], use_cache=False).loss for ids in windows)
    return math.exp(sum(map(float, losses)) / len(windows))


def _by_makers(name: str, dtype: torch.dtype) -> Any:
    path, options = Path(name), {"dtype": dtype, "use_kernels": False}
    folder, file = (path.parent, path.name) if is_gguf(name) else (name, None)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, gguf_file=file, **options)


def _tokens_per_s(model: Any, first: Tensor, trials: int | None) -> float:
    """Of greedy decoding by the compiled model, from an empty cache. The best of three runs."""
    fast, seconds = torch.compile(model, backend=BACKEND, dynamic=False), []
    cache = transformers.StaticCache(model.config, _NEW_TOKENS + 1)
    given = {cache_keyword(model): cache}
    with tuner.autotune(trials):
        model(first, **given)
        fast(first.clone(), **given)
    for _ in range(3):
        cache.reset()
        token, start = first.clone(), time.perf_counter()
        for _ in range(_NEW_TOKENS):
            token = fast(token, **given).logits.argmax(-1)
        token.cpu()
        seconds.append(time.perf_counter() - start)
    return _NEW_TOKENS / min(seconds)


def main(
    text: Annotated[Path, typer.Argument(help="A file in UTF-8.")],
    checkpoints: Annotated[list[str], typer.Argument(help="Folders, hub ids or GGUF files.")],
    tokenizer: Annotated[str, typer.Option(help="A folder or a hub id.")],
    windows: Annotated[int, typer.Option(min=1, help=f"Of {_WINDOW} tokens.")] = 8,
    dtype: Annotated[str | None, typer.Option(help="Default: the checkpoint's.")] = None,
    decode: Annotated[bool, typer.Option(help="Also time the compiled model.")] = False,
    trials: Annotated[int | None, typer.Option(min=1, help="As in tuner search.")] = None,
    target: flags.Target = None,
    format: flags.Format = "table",
) -> None:
    """Print each checkpoint's perplexity on the start of the text."""
    device = find_device(target).target
    tokens = transformers.AutoTokenizer.from_pretrained(tokenizer).encode(
        text.read_text("utf-8-sig")
    )
    if len(tokens) < windows * _WINDOW:
        raise ValueError(f"{text} has {len(tokens)} tokens, and {windows * _WINDOW} are needed")
    ids = torch.tensor(tokens[: windows * _WINDOW], device=device).view(windows, _WINDOW)
    terminal.log_to_stderr()
    os.environ["TUNER_ON_MISS"] = "error"
    rows: list[Row] = []
    for name in checkpoints:
        torch.compiler.reset()
        with torch.no_grad():
            model = tuner.from_pretrained(name, device=device, dtype=dtype)
            with tuner.autotune(trials):
                ours = perplexity(model, ids)
            try:
                makers = perplexity(_by_makers(name, model.dtype).to(device), ids)
            except RuntimeError as error:
                terminal.note(f"{name}: its makers' code fails: {error}")
                makers = math.nan
            speed = _tokens_per_s(model, ids[:1, :1], trials) if decode else None
        row = {"checkpoint": Path(name).name, "our": ours, "makers": makers}
        rows.append(row | {"difference": ours / makers - 1, "tokens_per_s": speed})
        terminal.note(f"{name}: {ours:.3f} against {makers:.3f}")
    formats.write(Listing(list(rows[0]), _COLUMNS), rows, format)


if __name__ == "__main__":
    run(main)
