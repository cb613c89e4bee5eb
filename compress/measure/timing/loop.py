"""Timing several calls side by side in one process."""

import random
import time
from collections.abc import Callable, Sequence

Clock = Callable[[], float]
WARM_UP_SECONDS = 0.03
REWARM_SECONDS = 0.002
BURST = 5
ROUNDS = range(2, 13)  # the fewest and the most


def _warm(call: Callable[[], object], seconds: float, least: int, clock: Clock) -> None:
    end = clock() + seconds
    while least > 0 or clock() < end:
        call()
        least -= 1


def interleave(
    calls: Sequence[Callable[[], object]], seconds: float, clock: Clock = time.perf_counter
) -> list[list[float]]:
    """Milliseconds for each call. They take turns in random order, so that a drift in speed falls on all alike.

    A turn starts untimed, to win the caches back from the call before, and then times a short burst.
    """
    for call in calls:
        _warm(call, WARM_UP_SECONDS, 2, clock)
    samples: list[list[float]] = [[] for _ in calls]
    deadline = clock() + seconds
    for done in range(ROUNDS[-1]):
        if done >= ROUNDS[0] and clock() > deadline:
            break
        for turn in random.sample(range(len(calls)), len(calls)):
            _warm(calls[turn], REWARM_SECONDS, 1, clock)
            for _ in range(BURST):
                start = clock()
                calls[turn]()
                samples[turn].append(float(f"{(clock() - start) * 1000:.4g}"))
    return samples
