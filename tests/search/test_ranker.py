import itertools
import math
import random
import statistics

import numpy as np

from tuner.search.model.ranker import Ranker

POINTS = list(itertools.product(range(8), repeat=4))
INDEX = {point: index for index, point in enumerate(POINTS)}
KNOBS = np.array(POINTS, dtype=np.float32)
NO_ESTIMATE = np.zeros(len(POINTS))


def latency(point):
    """A valley with a coupling between knobs, beside a region where every config fails."""
    a, b, c, d = point
    return (
        None
        if d > 5
        else math.exp(0.3 * abs(a - 5) + 0.2 * abs(a + b - 7) + 0.15 * abs(c - 1) + 0.1 * d)
    )


def neighbours(index):
    point = POINTS[index]
    near = ((*point[:i], point[i] + s, *point[i + 1 :]) for i in range(4) for s in (-1, 1))
    return [INDEX[other] for other in near if other in INDEX]


def run(seed, trials, prior=NO_ESTIMATE):
    ranker, tried = Ranker(KNOBS, KNOBS[:, :0], prior, neighbours, seed), []
    for _ in range(trials):
        tried.append(ranker.propose())
        ranker.observe(tried[-1], latency(POINTS[tried[-1]]))
    return [POINTS[index] for index in tried]


def best(points):
    return min(filter(None, map(latency, points)))


def test_guidance_beats_random_and_learns_from_failures():
    guided = [run(seed, 48) for seed in range(5)]
    blind = [random.Random(seed).sample(POINTS, 48) for seed in range(51)]
    assert statistics.median(map(best, guided)) < 1.11 < 1.3 < statistics.median(map(best, blind))
    late = [point for points in guided for point in points[16:]]
    assert sum(latency(point) is None for point in late) < 0.15 * len(
        late
    )  # a quarter of the space


def test_the_seed_decides():
    assert run(1, 12) == run(1, 12) != run(2, 12)


def test_an_estimate_leads_until_trials_overrule_it():
    tried = run(0, 48, np.log(1 + 0.1 * KNOBS[:, 0]))
    assert tried[0][0] == 0
    assert min(tried, key=lambda point: latency(point) or math.inf)[0] in (4, 5, 6)


def test_it_keeps_exploring():
    assert any((latency(point) or 9) > 2 for point in run(0, 80)[50:])


def test_each_config_is_proposed_once():
    ranker = Ranker(KNOBS[:20], KNOBS[:20, :0], NO_ESTIMATE[:20], lambda index: [], seed=0)
    assert sorted(ranker.propose() for _ in range(20)) == list(range(20))
    assert ranker.remaining == 0
