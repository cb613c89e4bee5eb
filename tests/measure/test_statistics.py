from collections import Counter

import numpy as np
import pytest
from scipy import stats

from compress.measure.statistics import difference, latency, speedup
from compress.store.results import Run
from tests.helpers import samples


@pytest.mark.parametrize(
    ("ms", "noise", "verdict"),
    [(0.9, 0.005, "faster"), (1.1, 0.005, "slower"), (1.015, 0.002, "no difference"), (1, 0.2, "inconclusive")],
)
def test_verdicts(ms, noise, verdict):
    before, after = samples(1, 0, noise), samples(ms, 1, noise)
    assert speedup(before, after).verdict == verdict
    assert speedup(before, after).value == pytest.approx(latency(before).value / latency(after).value)


def test_a_model_against_itself_is_hardly_ever_called_different():
    verdicts = Counter(speedup(samples(1, 2 * n, 0.05), samples(1, 2 * n + 1, 0.05)).verdict for n in range(300))
    assert verdicts["faster"] + verdicts["slower"] <= 9


def test_drift_that_both_share_cancels():
    drift = np.linspace(1, 2, 8)[:, None]
    assert speedup(drift * samples(1), drift * samples(0.9, 1)).low > 1.09


def test_with_one_seed_the_interval_is_a_paired_t_test_over_blocks():
    blocks = np.random.default_rng(0).normal(80, 5, (2, 20))
    runs = [[Run(seed=0, scores={"top1": own.mean()}, jackknife=list((own.sum() - own) / 19))] for own in blocks]
    found = difference(*runs, "top1")
    assert (found.low, found.high) == pytest.approx(tuple(stats.ttest_rel(blocks[1], blocks[0]).confidence_interval()))


def test_disagreeing_seeds_widen_the_interval():
    def runs(*scores):
        return [Run(seed=0, scores={"top1": score}, jackknife=[score] * 3) for score in scores]

    assert difference(runs(80, 81, 82), runs(82, 83.1, 83.9), "top1").verdict == "better"
    assert difference(runs(80, 81, 82), runs(86, 79, 84), "top1").verdict == "cannot be told apart"
