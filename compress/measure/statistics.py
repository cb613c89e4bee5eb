"""What raw samples and scores say, with intervals."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median, variance

import numpy as np
from scipy.special import stdtrit

from compress.store.results import Run, Score

Samples = Sequence[Sequence[float]]  # milliseconds, one list for each process
NEGLIGIBLE = 0.03
LATENCY_CONFIDENCE, SCORE_CONFIDENCE = 0.99, 0.95


@dataclass(frozen=True)
class Interval:
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Speedup(Interval):
    @property
    def verdict(self) -> str:
        if self.low >= 1 - NEGLIGIBLE and self.high <= 1 + NEGLIGIBLE:
            return "no difference"
        return "faster" if self.low > 1 else "slower" if self.high < 1 else "inconclusive"


@dataclass(frozen=True)
class Difference(Interval):
    has_interval: bool = True  # without one, `low` and `high` only repeat the value

    @property
    def verdict(self) -> str:
        if not self.has_interval:
            return "no interval"
        return "better" if self.low > 0 else "worse" if self.high < 0 else "cannot be told apart"


def _margin(logs: np.ndarray) -> float:
    """Half of Student's interval for their mean."""
    return float(stdtrit(len(logs) - 1, (1 + LATENCY_CONFIDENCE) / 2) * logs.std(ddof=1) / len(logs) ** 0.5)


def _logs(samples: Samples) -> np.ndarray:
    return np.log([median(process) for process in samples])


def latency(samples: Samples) -> Interval:
    """The geometric mean of the processes' medians. The ratio of two is exactly their `speedup`."""
    logs = _logs(samples)
    return Interval(*np.exp(logs.mean() + _margin(logs) * np.array([0, -1, 1])).tolist())


def speedup(before: Samples, after: Samples) -> Speedup:
    """Paired by process: samples within one share its luck, and both models share the machine's drift."""
    logs = _logs(before) - _logs(after)
    return Speedup(*np.exp(logs.mean() + _margin(logs) * np.array([0, -1, 1])).tolist())


def spread(samples: Samples) -> dict[str, float]:
    pooled = np.concatenate([np.asarray(process) for process in samples])
    p90, p99 = np.percentile(pooled, [90, 99]).tolist()
    return {"p90_ms": p90, "p99_ms": p99, "mean100_ms": float(pooled[:100].mean())}


def _jackknife_variance(jackknife: np.ndarray) -> float:
    """A block that holds all of a set's boxes leaves a NaN."""
    known = jackknife[np.isfinite(jackknife)]
    return (len(jackknife) - 1) * float(known.var()) if len(known) > 1 else 0.0


def _bounds(values: list[float], jackknife: np.ndarray) -> tuple[float, float, float]:
    """Two sources of chance add up: which images were held out, and, given several, the seed."""
    blocks, seeds, centre = len(jackknife), len(values), fmean(values)
    parts = [(_jackknife_variance(jackknife), blocks - 1)] if blocks > 1 else []
    parts += [(variance(values) / seeds, seeds - 1)] if seeds > 1 else []
    if not (total := sum(share for share, _ in parts)):
        return centre, centre, centre
    freedom = total**2 / sum(share**2 / count for share, count in parts)  # Welch and Satterthwaite
    margin = float(stdtrit(freedom, (1 + SCORE_CONFIDENCE) / 2)) * total**0.5
    return centre, centre - margin, centre + margin


def _paired(before: Sequence[float], after: Sequence[float]) -> np.ndarray:
    """The jackknife of a difference. It is empty unless both were scored on the same blocks."""
    return np.subtract(after, before) if len(before) == len(after) else np.empty(0)


def score(runs: Sequence[Run], metric: str) -> Interval:
    return Interval(*_bounds([run.scores[metric] for run in runs], np.mean([run.jackknife for run in runs], axis=0)))


def difference(before: Sequence[Run], after: Sequence[Run], metric: str) -> Difference:
    """Paired by image, and by seed as far as both have seeds."""
    pairs = list(zip(before, after, strict=False))
    jackknife = np.mean([_paired(old.jackknife, new.jackknife) for old, new in pairs], axis=0)
    changes = [new.scores[metric] - old.scores[metric] for old, new in pairs]
    return Difference(*_bounds(changes, jackknife), has_interval=len(jackknife) > 1)


def interval(single: Score) -> Interval:
    return Interval(*_bounds([single.value], np.array(single.jackknife)))


def change(before: Score, after: Score) -> Difference:
    """Between two sets of weights, paired by image."""
    jackknife = _paired(before.jackknife, after.jackknife)
    return Difference(*_bounds([after.value - before.value], jackknife), has_interval=len(jackknife) > 1)


def standard_error(before: Score, after: Score) -> float:
    """Of their `change`."""
    return _jackknife_variance(_paired(before.jackknife, after.jackknife)) ** 0.5
