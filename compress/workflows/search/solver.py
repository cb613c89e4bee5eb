"""A multiple-choice knapsack: at most one step for each layer."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp

from compress.methods.plan import Step


@contextlib.contextmanager
def _stdout_to_nowhere() -> Iterator[None]:
    """HiGHS sometimes prints a debugging line from C++, which would spoil --json."""
    kept = os.dup(1)
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), 1)
    try:
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


def fastest(savings: dict[Step, float]) -> list[Step]:
    return list({step.layer: step for step in sorted(savings, key=savings.__getitem__)}.values())


def least_damage(savings: dict[Step, float], damage: dict[Step, float], need: float) -> list[Step]:
    """The steps that save `need` in all, or as much as can be saved."""
    steps = list(damage)
    most = fastest({step: savings[step] for step in steps})
    if need >= sum(map(savings.__getitem__, most)):
        return most
    one_each = LinearConstraint([[step.layer == each.layer for step in steps] for each in most], ub=1)
    enough = LinearConstraint([savings[step] / need for step in steps], lb=1)
    costs = np.array([damage[step] for step in steps])
    with _stdout_to_nowhere():
        solution = milp(costs / (costs.mean() or 1), integrality=1, bounds=Bounds(0, 1), constraints=[one_each, enough])
    return [step for step, taken in zip(steps, solution.x, strict=True) if taken > 0.5]
