"""Choose the next config to try. This knows only numbers: nothing of templates or hardware."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import xgboost

_PARAMETERS = {
    "objective": "reg:squarederror",
    "max_depth": 4,
    "eta": 0.25,
    "min_child_weight": 0,
    "lambda": 0.5,
    "colsample_bylevel": 0.5,
    "tree_method": "exact",
    "nthread": 1,  # the other cores are compiling
}
_ROUNDS = 30
_FREE_BONUS = 0.02
_MIN_TRIALS = 3  # before which the estimates alone rank the space


class Ranker:
    """XGBoost learns by how much each config's latency differs from its analytical estimate.

    Configs are indices into `features`. Proposals take turns: the model's favourite, the best
    neighbour of a leader, and one that explores. The `free` configs need no compiling, which is
    most of a trial's cost, so they go first where there is little to choose.
    """

    def __init__(
        self,
        features: Sequence[Mapping[str, float]],
        neighbours: Callable[[int], Iterable[int]],
        seed: int,
        free: Sequence[int] = (),
    ) -> None:
        names = sorted({name for row in features for name in row})
        self._features = np.array(
            [[row.get(name, math.nan) for name in names] for row in features], dtype=np.float32
        ).reshape(len(features), len(names))
        self._prior = np.log([row.get("estimate_us", 1.0) for row in features])
        self._neighbours = neighbours
        self._random = random.Random(seed)
        self._tiebreak = np.random.default_rng(seed).uniform(0, 1e-4, len(features))
        self._free = np.zeros(len(features), dtype=bool)
        self._free[list(free)] = True
        self._tiebreak -= _FREE_BONUS * self._free
        self._open = np.ones(len(features), dtype=bool)
        self._latencies: dict[int, float | None] = {}
        self._predicted: np.ndarray | None = None
        self._turns = itertools.cycle(
            (self._favourite, self._neighbour, self._favourite, self._explorer, self._neighbour)
        )

    @property
    def remaining(self) -> int:
        return int(self._open.sum())

    def take(self, index: int) -> None:
        """Never propose this config (again)."""
        self._open[index] = False

    def observe(self, index: int, latency_us: float | None) -> None:
        """Learn from a trial; None is a failure. The model is refitted at the next proposal."""
        self.take(index)
        self._latencies[index] = latency_us
        self._predicted = None

    def propose(self, among: Iterable[int] | None = None) -> int:
        """Take the next config; or the most promising of `among`, which must hold an open one."""
        if among is None:
            index = next(self._turns)()
        else:
            index = self._best([i for i in among if self._open[i]])
        self.take(index)
        return index

    def predict(self) -> np.ndarray:
        """The log latency of every config."""
        if self._predicted is None:
            self._predicted = self._prior + self._correction() + self._tiebreak
        return self._predicted

    def _correction(self) -> np.ndarray | float:
        good = [latency for latency in self._latencies.values() if latency is not None]
        if len(self._latencies) < _MIN_TRIALS or not good:
            return 0.0
        tried = list(self._latencies)
        # A failure counts as slower than anything seen, so its like are tried last.
        measured = np.log([self._latencies[index] or 2 * max(good) for index in tried])
        errors = measured - self._prior[tried]
        # It is the order of the fast configs that matters.
        weights = np.exp(math.log(min(good)) - measured).clip(0.1)
        parameters = _PARAMETERS | {
            "base_score": float(np.quantile(errors, 0.25)),  # hopeful about what is untried
            "seed": self._random.randrange(2**31),
        }
        data = xgboost.DMatrix(self._features[tried], errors, weight=weights, nthread=1)
        return np.asarray(xgboost.train(parameters, data, _ROUNDS).inplace_predict(self._features))

    def _best(self, indices: Sequence[int]) -> int:
        return int(indices[int(np.argmin(self.predict()[indices]))])

    def _favourite(self) -> int:
        """The best prediction, less a bonus for features that few trials have had."""
        seen = np.zeros(len(self._open))
        if not self._open.all():
            # The share of features in common with the most similar config that has been taken.
            recent = self._features[~self._open][-256:]
            seen = np.max([(self._features == row).mean(axis=1) for row in recent], axis=0)
        score = np.where(self._open, self.predict() + 0.08 * seen, np.inf)
        return int(np.argmin(score))

    def _neighbour(self) -> int:
        """One step of one knob from a leader: this finds what the features do not explain."""
        leaders = sorted((us, index) for index, us in self._latencies.items() if us is not None)
        for _, leader in leaders[self._random.choice((0, 0, 1, 2)) :]:
            if near := [index for index in self._neighbours(leader) if self._open[index]]:
                return self._best(near)
        return self._favourite()

    def _explorer(self) -> int:
        """A random config, log-uniform in rank: any can come up, and hopeless ones seldom do."""
        indices = np.flatnonzero(self._open)
        if (free := indices[self._free[indices]]).size > 32 and self._random.random() < 0.75:
            indices = free
        ranked = indices[np.argsort(self.predict()[indices])]
        return int(ranked[int(len(ranked) ** self._random.uniform(0.4, 1)) - 1])
