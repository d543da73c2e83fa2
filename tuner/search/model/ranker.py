"""Choose the next config to try. This knows only numbers: nothing of templates or hardware."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import xgboost

from tuner.search.model.gaussian_process import MOST_POINTS, GaussianProcess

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
_ROUNDS = 25
_LEAST_TRIALS = 5  # before the trees learn from them
_OPTIMISM = 2.5  # deviations that a config's merit may turn out to be above its prediction
_DEVIATIONS = {False: 0.15, True: 0.05}  # of a prior's merits, by whether it is trusted
_FREE_BONUS = 0.04
_NEIGHBOUR_TURN = 4


def as_matrix(rows: Sequence[Mapping[str, float]], names: Sequence[str]) -> np.ndarray:
    """Lay out rows of named values as a matrix, with NaN where a row lacks one."""
    cells = [[row.get(name, math.nan) for name in names] for row in rows]
    return np.array(cells, dtype=np.float32).reshape(len(rows), len(names))


class Ranker:
    """Configs are rows of `knobs` and of `features`; `prior` predicts their log latencies.

    A config's merit is the square of its speed over that of the best so far, so that the models
    spend themselves on the fast ones. XGBoost, on every feature, and a Gaussian process, on the
    knobs, each learn how far the prior's merits are off. The next config is the one that may be
    best. `free` ones need no compiling, and go first where there is little to choose.
    """

    def __init__(
        self,
        knobs: np.ndarray,
        features: np.ndarray,
        prior: np.ndarray,
        neighbours: Callable[[int], Iterable[int]],
        seed: int,
        free: Sequence[int] = (),
        trusts_prior: bool = False,
    ) -> None:
        self._features, self._prior = np.column_stack([knobs, features, prior]), prior
        self._process = GaussianProcess(knobs, _DEVIATIONS[trusts_prior])
        self._neighbours = neighbours
        self._random = np.random.default_rng(seed)
        self._bonus = self._random.uniform(0, 1e-4, len(prior))
        self._bonus[list(free)] += _FREE_BONUS
        self._open = np.ones(len(prior), dtype=bool)
        self._latencies: dict[int, float | None] = {}
        self._pending: list[int] = []
        self._fitted_at = 0
        self._learnt: tuple[list[int], np.ndarray, np.ndarray] | None = None

    @property
    def remaining(self) -> int:
        return int(self._open.sum())

    def take(self, index: int) -> None:
        """Never propose this config (again)."""
        if self._open[index]:
            self._open[index] = False
            self._pending.append(index)

    def observe(self, index: int, latency_us: float | None) -> None:
        """Learn from a trial; None is a failure. The models are refitted when next asked."""
        self._open[index], self._latencies[index], self._learnt = False, latency_us, None
        self._pending = [other for other in self._pending if other != index]

    def propose(self, among: Iterable[int] | None = None) -> int:
        """Take the next config; or the most promising of `among`, which must hold an open one."""
        taken = len(self._open) - self.remaining
        if among is None and len(self._latencies) >= 2 * _LEAST_TRIALS:
            among = self._near_a_leader() if taken % _NEIGHBOUR_TURN == 0 else None
        allowed = (
            np.flatnonzero(self._open) if among is None else [i for i in among if self._open[i]]
        )
        score = self._bonus
        if len(self._latencies) >= _LEAST_TRIALS or np.ptp(self._prior):  # or else at random
            score = score + self.merits(_OPTIMISM)
        index = int(allowed[int(np.argmax(score[allowed]))])
        self.take(index)
        return index

    def gain(self, optimism: float = 0) -> float:
        """Predict the share of the best time so far that an untried config would save."""
        untried = np.ones(len(self._open), dtype=bool)
        untried[list(self._latencies)] = False
        return float(1 - self.merits(optimism)[untried].max(initial=1) ** -0.5)

    def merits(self, optimism: float) -> np.ndarray:
        points, errors, expected = self._learnt = self._learnt or self._learn()
        smooth, deviation = self._process.predict(points, errors, self._pending)
        share = 0.5 if len(points) >= _LEAST_TRIALS else 1
        result: np.ndarray = expected + share * smooth + optimism * deviation
        return result

    def _learn(self) -> tuple[list[int], np.ndarray, np.ndarray]:
        """Refit the models. Return the Gaussian process's points, their errors, and all merits."""
        tried = np.array(list(self._latencies), dtype=int)
        logs = np.log([latency or math.inf for latency in self._latencies.values()])
        good = np.isfinite(logs)
        merits, level = np.zeros(len(tried)), self._prior.min()
        if good.any():
            merits = np.exp(2 * (logs.min() - logs))
            level = logs.min() - np.average((logs - self._prior[tried])[good], weights=merits[good])
        expected = np.exp(np.minimum(2 * (level - self._prior), 1.5))
        errors = merits - expected[tried]
        # The best, and then the latest; pending ones must fit too.
        half = MOST_POINTS // 2 - 8
        kept = list(dict.fromkeys([*np.argsort(logs)[:half], *range(len(tried))[::-1]]))[: 2 * half]
        points = tried[kept].tolist()
        if len(tried) >= _LEAST_TRIALS:
            parameters = _PARAMETERS | {"seed": int(self._random.integers(2**31))}
            data = xgboost.DMatrix(self._features[tried], errors, nthread=1)
            trees = xgboost.train(parameters, data, _ROUNDS)
            expected += 0.5 * trees.inplace_predict(self._features)
            if len(tried) >= self._fitted_at + 4:
                self._fitted_at = len(tried)
                self._process.fit(points, errors[kept])
        return points, errors[kept], expected

    def _near_a_leader(self) -> list[int] | None:
        """List configs one knob step from a leader. This finds what the features miss."""
        leaders = sorted((us, index) for index, us in self._latencies.items() if us is not None)
        nears = (
            [i for i in self._neighbours(leader) if self._open[i]] for _, leader in leaders[:3]
        )
        return next(filter(None, nears), None)
