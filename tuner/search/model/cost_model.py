"""One XGBoost model for an operator: how far each estimate is off, on any workload and device."""

import math
import random
from collections.abc import Iterable, Sequence

import numpy as np
import xgboost

from tuner.candidates import Candidate
from tuner.ops import Workload
from tuner.schedules.device import Device
from tuner.search.model import features
from tuner.search.model.ranker import as_matrix

MOST_TRIALS = 40_000  # that it is fitted to; beyond that, a sample of the workloads
_PARAMETERS = {
    "objective": "reg:squarederror",
    "max_depth": 7,
    "eta": 0.12,
    "min_child_weight": 1,
    "lambda": 2,
    "colsample_bynode": 0.5,
    "max_bin": 64,
    "base_score": 0,
    "nthread": 1,
    "seed": 0,
}
_ROUNDS = 40, 100  # of the fit that finds the workloads' levels, and of the one that is kept
_REFIT_GROWTH = 1.15
_WORST = 1.0  # in log latency behind a workload's best; a failure counts as this too


class CostModel:
    """It predicts log latencies up to a constant for each workload, which no ranking needs."""

    def __init__(self) -> None:
        self._names: dict[str, None] = {}
        # For each workload: blocks of rows, each with its log estimate and its log latency first.
        self._rows: dict[tuple[Device, Workload], list[np.ndarray]] = {}
        self._count = self._fitted_count = 0
        self._fitted: tuple[xgboost.Booster, list[str]] | None = None

    def add(
        self, device: Device, workload: Workload, trials: Iterable[tuple[Candidate, float | None]]
    ) -> None:
        shared, rows = features.of_workload(workload, device), []
        for candidate, latency_us in trials:
            own, estimate = features.derived(candidate, workload, device)
            times = {"estimate": estimate, "latency": math.log(latency_us or math.inf)}
            rows.append(times | shared | own | features.of_knobs(candidate))
            self._names |= dict.fromkeys(rows[-1])
        if rows:
            self._rows.setdefault((device, workload), []).append(as_matrix(rows, [*self._names]))
            self._count += len(rows)

    def correction(
        self, workload: Workload, device: Device, names: Sequence[str], rows: np.ndarray
    ) -> np.ndarray | float:
        """Predict what to add to candidates' log estimates, from their features under `names`."""
        if self._count > self._fitted_count * _REFIT_GROWTH:
            self._fit()
        if self._fitted is None:
            return 0.0
        booster, wanted = self._fitted
        shared = as_matrix([features.of_workload(workload, device)], wanted)
        matrix = np.repeat(shared, len(rows), axis=0)
        for at, name in enumerate(wanted):
            if name in names:
                matrix[:, at] = rows[:, names.index(name)]
        return np.asarray(booster.inplace_predict(matrix))

    def _fit(self) -> None:
        self._fitted_count, width = self._count, len(self._names)
        blocks, total = [], 0
        for parts in random.Random(0).sample(list(self._rows.values()), len(self._rows)):
            block = np.full((sum(map(len, parts)), width), np.nan, np.float32)
            for part, end in zip(parts, np.cumsum([len(part) for part in parts]), strict=True):
                block[end - len(part) : end, : part.shape[1]] = part
            if len(block) > 1 and np.isfinite(best := block[:, 1].min()) and total < MOST_TRIALS:
                block[:, 1] = np.minimum(block[:, 1] - best, _WORST)
                block[:, 0] -= block[:, 0].min()
                blocks.append(block)
                total += len(block)
        if not blocks:
            return
        matrix = np.concatenate(blocks)
        groups = np.repeat(np.arange(len(blocks)), [len(block) for block in blocks])
        errors, weights = matrix[:, 1] - matrix[:, 0], np.exp(-3 * matrix[:, 1])
        data = xgboost.QuantileDMatrix(matrix[:, 2:], weight=weights, max_bin=64, nthread=1)
        predicted = np.zeros(len(matrix))
        # Workloads try different configs, so their levels depend on the model, and it on them.
        for rounds in _ROUNDS:
            totals = np.bincount(groups, weights * (errors - predicted))
            levels = totals / np.bincount(groups, weights)
            data.set_label(errors - levels[groups])
            booster = xgboost.train(_PARAMETERS, data, rounds)
            predicted = booster.predict(data)
        self._fitted = booster, list(self._names)[2:]
