"""The tokens a second of transformers' `generate_batch`, on a stock model and on a patched copy.

    python -m tools.batch_rate llama3.2-1b --requests 64

The weights and the prompts are random. The sides take turns, and each has its median. The stock
model also runs without cuDNN's attention, which plans again at every step.
"""

import copy
import statistics
import time
from typing import Annotated, Any

import torch
import transformers
import typer

import tuner
from tools.model_speed import built
from tools.running import run
from tuner.cli import flags, terminal
from tuner.reports.tables import formats
from tuner.reports.tables.formats import Column, Listing, Row
from tuner.runtime.misses import flush_misses
from tuner.schedules.device import find_device

_COLUMNS = (
    Column("stock tokens/s", "stock", "{:.1f}"),
    Column("without cuDNN", "no_cudnn", "{:.1f}"),
    Column("patched tokens/s", "patched", "{:.1f}"),
    Column("speed-up", "speed_up", "{:.2f}x"),
)


def _rate(model: Any, has_cudnn: bool, prompts: list[list[int]], tokens: int) -> float:
    torch.backends.cuda.enable_cudnn_sdp(has_cudnn)
    settings = transformers.GenerationConfig(
        max_new_tokens=tokens, do_sample=False, eos_token_id=-1
    )
    blocks = sum((len(prompt) + tokens) // 256 + 2 for prompt in prompts)
    limits = transformers.ContinuousBatchingConfig(num_blocks=blocks, max_batch_tokens=1024)
    start = time.perf_counter()
    done = model.generate_batch(
        prompts, settings, continuous_batching_config=limits, progress_bar=False
    )
    return sum(len(each.generated_tokens) for each in done.values()) / (time.perf_counter() - start)


def main(
    model: Annotated[str, typer.Argument(help="A preset, a config.json or a hub id.")],
    requests: Annotated[int, typer.Option(min=1)] = 16,
    prompt: Annotated[int, typer.Option(min=1, help="The longest prompt.")] = 256,
    tokens: Annotated[int, typer.Option(min=1, help="New ones, for each request.")] = 32,
    rounds: Annotated[int, typer.Option(min=1)] = 3,
    target: flags.Target = None,
    format: flags.Format = "table",
) -> None:
    """Time both in bf16. Run it once, then `tuner search --misses`, and then again."""
    device = find_device(target)
    stock = built(model, "bf16", device.target, prompt + tokens)
    tuner.patch(patched := copy.deepcopy(stock))
    terminal.log_to_stderr()
    lengths = torch.randint(1, prompt + 1, (requests,)).tolist()
    prompts = [torch.randint(stock.config.vocab_size, (own,)).tolist() for own in lengths]
    sides = (stock, True), (stock, False), (patched, True)
    rates = [[_rate(*side, prompts, tokens) for side in sides] for _ in range(rounds + 1)]
    flush_misses()
    _, *warm = rates
    before, plain, after = map(statistics.median, zip(*warm, strict=True))
    row: Row = {"stock": before, "no_cudnn": plain, "patched": after, "speed_up": after / before}
    formats.write(Listing([*row, "device"], _COLUMNS), [row | {"device": str(device)}], format)


if __name__ == "__main__":
    run(main)
