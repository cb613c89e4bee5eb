"""Timing several calls side by side in one process."""

import random
import time
from collections.abc import Callable, Sequence

Clock = Callable[[], float]
WARM_UP_SECONDS = 0.01
REWARM_SECONDS = 0.002
BURSTS = range(2, 6)  # the fewest and the most timed calls in a turn
ROUNDS = range(2, 13)  # the fewest and the most


def _warm(call: Callable[[], object], seconds: float, least: int, clock: Clock) -> None:
    end = clock() + seconds
    while least > 0 or clock() < end:
        call()
        least -= 1


def _burst(calls: Sequence[Callable[[], object]], seconds: float, clock: Clock) -> int:
    """Warm each call up, and find the longest burst with which the fewest rounds fit into the time."""
    one_of_each = 0.0
    for call in calls:
        _warm(call, WARM_UP_SECONDS, 1, clock)
        start = clock()
        call()
        one_of_each += clock() - start
    return max((burst for burst in BURSTS if ROUNDS[0] * (1 + burst) * one_of_each <= seconds), default=BURSTS[0])


def interleave(
    calls: Sequence[Callable[[], object]], seconds: float, clock: Clock = time.perf_counter
) -> list[list[float]]:
    """Milliseconds for each call. They take turns in random order, so that a drift in speed falls on all alike.

    A turn starts untimed, to win the caches back from the call before, and then times a short burst.
    """
    burst = _burst(calls, seconds, clock)
    samples: list[list[float]] = [[] for _ in calls]
    deadline = clock() + seconds
    for done in range(ROUNDS[-1]):
        if done >= ROUNDS[0] and clock() > deadline:
            break
        for turn in random.sample(range(len(calls)), len(calls)):
            _warm(calls[turn], REWARM_SECONDS, 1, clock)
            for _ in range(burst):
                start = clock()
                calls[turn]()
                samples[turn].append(float(f"{(clock() - start) * 1000:.4g}"))
    return samples
