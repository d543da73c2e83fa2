"""Run the search against a measured space, and print the share of the best speed that it reaches.

python tools/replay_search.py SPACE.csv --column ms_A100 --trials 64 --seeds 21
"""

import json
import math
import random
import sys
from collections.abc import Iterable
from pathlib import Path
from statistics import geometric_mean, mean, median
from typing import Annotated

import typer

if not __package__:  # run as a file, from a checkout that may not be installed
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from tools import spaces
from tools.running import run
from tools.spaces import Recorded, Times
from tuner.search.budget import GENERATED_TRIALS, Budget
from tuner.search.model.transfer import TransferData
from tuner.search.picks import picks
from tuner.search.proposer import Proposer
from tuner.search.settings import Settings
from tuner.search.space import Table


def search(
    recorded: Recorded, data: TransferData, trials: int, seed: int, stop_early: bool = False
) -> Times:
    budget = Budget(Settings(stop_early=stop_early), recorded.workload, lambda: data)
    table = Table.of([*recorded.times], recorded.workload, recorded.device)
    proposer = Proposer(table, data, budget.has_neighbours(), seed)
    tried: Times = {}
    while len(tried) < trials and not budget.has_converged(proposer):
        if (candidate := proposer.propose()) is None:
            break
        tried[candidate] = recorded.times.get(candidate)
        proposer.observe(candidate, tried[candidate])
    return tried


def borrow(recorded: Recorded, data: TransferData) -> list[float | None]:
    """The times of the configs that a miss would check."""
    table = Table.of([*recorded.times], recorded.workload, recorded.device)
    return [recorded.times.get(candidate) for candidate in picks(table, data)]


def learn(data: TransferData, others: Iterable[Recorded], seed: int) -> TransferData:
    """Add to the transfer data what default searches of other spaces would store."""
    for other in others:
        tried = search(other, data, GENERATED_TRIALS, seed, stop_early=True)
        ranking = sorted((c for c in tried if tried[c]), key=lambda c: tried[c] or 0)
        data.add_trials(other.device, other.workload, list(tried.items()))
        data.add_winner(other.device, other.workload, ranking)
    return data


def share(recorded: Recorded, times: Iterable[float | None]) -> float:
    return recorded.best / min(filter(None, times), default=math.inf)


def replay(
    found: dict[str, Recorded], columns: list[str], trials: int, seeds: int, transfer: bool
) -> dict[str, object]:
    """Return the median, over the seeds, of the geometric mean over the columns."""
    for column in columns:
        if column not in found:
            raise ValueError(
                f"there is no column {column} with times; there are {', '.join(found)}"
            )
    chosen = [found[column] for column in columns]
    others = [space for column, space in found.items() if transfer and column not in columns]
    shares: dict[str, list[float]] = {}
    counts: list[int] = []
    for seed in range(seeds):
        data = learn(TransferData(chosen[0].device), others, seed)
        guided = [[*search(space, data, trials, seed, transfer).values()] for space in chosen]
        everything = [list(space.times.values()) for space in chosen]
        blind = [random.Random(seed).sample(own, min(trials, len(own))) for own in everything]
        ways = {"guided": guided, "random": blind}
        if others:
            ways["borrowed"] = [borrow(space, data) for space in chosen]
        for name, runs in ways.items():
            own = list(map(share, chosen, runs))
            shares.setdefault(name, []).append(geometric_mean(own) if all(own) else 0)
        counts += map(len, guided)
    medians = {name: round(median(own), 4) for name, own in shares.items()}
    return {**medians, "trials": round(mean(counts), 2), "seeds": seeds, "columns": columns}


def main(
    space: Annotated[Path, typer.Argument(help="A CSV file of knobs and ms_NAME columns.")],
    column: Annotated[list[str] | None, typer.Option(help="Repeats. Default: all.")] = None,
    trials: Annotated[int, typer.Option(min=1)] = 64,
    seeds: Annotated[int, typer.Option(min=1)] = 21,
    transfer: Annotated[
        bool, typer.Option("--transfer", help="Learn from the other columns, and stop early.")
    ] = False,
) -> None:
    """Print the median share of the best speed, for the search, random configs and borrowing."""
    found = spaces.read(space)
    columns = [
        name if name in found else f"ms_{name.removeprefix('ms_')}" for name in column or found
    ]
    print(json.dumps(replay(found, columns, trials, seeds, transfer)))


if __name__ == "__main__":
    run(main)
