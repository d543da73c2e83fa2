"""A Gaussian process over the knobs. Trees cannot say where they know nothing; this can."""

from collections.abc import Sequence

import numpy as np

MOST_POINTS = 88
# With so few points and blocks this short, BLAS starts no threads to spin beside a timed kernel.
_BLOCK = 32
_NOISE = 0.01  # of the variance
_REACH = 1.5  # the weights of all the knobs together, before any trial
_PRIOR_POINTS = 2  # that the expected deviation counts for


class GaussianProcess:
    """Two configs correlate less for each knob in which they differ, by that knob's weight."""

    def __init__(self, knobs: np.ndarray, deviation: float) -> None:
        """`knobs` has a row for each config, with NaN for a knob that it lacks."""
        self._count, self._deviation = len(knobs), deviation
        self._codes, self._tables = [], []
        for column in np.nan_to_num(knobs, nan=-1).T:
            levels, codes = np.unique(column, return_inverse=True)
            if len(levels) > 1:
                apart = np.abs(levels[:, None] - levels) / np.ptp(levels)
                self._codes.append(np.resize(codes, -(-len(codes) // _BLOCK) * _BLOCK))
                self._tables.append((apart + 0.5 * (apart > 0)).astype(np.float32))
        self._usual = np.log(_REACH / max(len(self._codes), 1))
        self._log_weights = np.full(len(self._codes), self._usual)

    def fit(self, points: Sequence[int], values: np.ndarray) -> None:
        """Move the weights up the likelihood, within a log-normal prior."""
        if not self._codes or not np.ptp(values):
            return
        own = (codes[points] for codes in self._codes)
        apart = np.stack([t[np.ix_(c, c)] for t, c in zip(self._tables, own, strict=True)], -1)
        centred = values - values.mean()
        for _ in range(25):
            weights = np.exp(self._log_weights)
            kernel = np.exp(-np.einsum("ijk,k", apart, weights))
            inverse = np.linalg.inv(kernel + _NOISE * np.eye(len(points)))
            pull = inverse @ centred
            surprise = np.outer(pull, pull) * len(points) / (centred @ pull) - inverse
            slope = -0.5 * np.einsum("ij,ijk", surprise * kernel, apart) * weights
            self._log_weights += (0.15 * (slope - self._log_weights + self._usual)).clip(-0.3, 0.3)

    def predict(
        self, points: Sequence[int], values: np.ndarray, pending: Sequence[int]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return every config's mean and deviation. `pending` trials narrow the deviation."""
        everything, known = [*points, *pending][:MOST_POINTS], len(points)
        if not everything or not self._codes:
            return np.zeros(self._count), np.full(self._count, self._deviation)
        apart = np.zeros((len(self._codes[0]), len(everything)), np.float32)
        for codes, table, weight in zip(self._codes, self._tables, self._log_weights, strict=True):
            apart += (table[:, codes[everything]] * np.float32(np.exp(weight)))[codes]
        kernel = np.exp(-apart)
        among = kernel[everything] + _NOISE * np.eye(len(everything))
        mean, squares = np.zeros(len(kernel)), _PRIOR_POINTS * self._deviation**2
        if known:
            inverse = np.linalg.inv(among[:known, :known])
            level = (inverse @ values).sum() / inverse.sum()
            pull = inverse @ (values - level)
            mean = level + np.einsum("ij,j", kernel[:, :known], pull.astype(np.float32))
            squares += (values - level) @ pull
        blocks = kernel.reshape(-1, _BLOCK, len(everything))
        explained = np.einsum(
            "bij,bij->bi", blocks @ np.linalg.inv(among).astype(np.float32), blocks
        )
        variance = (1 - explained.ravel()).clip(0) * squares / (known + _PRIOR_POINTS)
        return mean[: self._count], np.sqrt(variance)[: self._count]
