"""Choosing the channels that stay: in aligned steps, down to a budget of MACs."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from compress.graph.channels import Coupling
from compress.graph.ops import Op
from compress.methods.dead import Signal

OVERSHOOT = 0.985  # a step that would land further below the budget waits while a smaller one may still do


class Ranking(NamedTuple):
    """For each bundle."""

    importance: np.ndarray
    signal: np.ndarray

    @classmethod
    def uniform(cls, coupling: Coupling) -> "Ranking":
        return cls(np.ones(len(coupling.frozen)), np.full(len(coupling.frozen), Signal.VARYING))

    def best_first(self, group: np.ndarray) -> np.ndarray:
        return group[np.lexsort((-self.importance[group], -self.signal[group]))]


@dataclass
class Budget:
    """Predicts what `compress.count` will report once some bundles are gone."""

    coupling: Coupling
    deployed: set[str]  # the layers that the count includes
    total: int  # before pruning; whatever is not a layer's own, such as a matrix product, is taken to stay
    limit: float

    def __post_init__(self) -> None:
        self._layers = [op for op in self.coupling.layers if op.macs and op.layer in self.deployed]
        self._macs = np.array([op.macs for op in self._layers], dtype=float)
        self._depthwise = np.array([op.depthwise for op in self._layers], dtype=bool)
        self._inputs = self._shares([op.inputs[0] for op in self._layers])
        self._outputs = self._shares(self._layers)

    def _shares(self, ops: list[Op]) -> csr_array:
        """Operators × bundles: the share of the operator's channels that is in the bundle."""
        rows = [self.coupling.bundles[op] for op in ops]
        widths = np.array([len(row) for row in rows], dtype=int)
        columns = np.concatenate([np.empty(0, dtype=int), *rows])
        starts = np.concatenate([[0], widths.cumsum()])
        return csr_array((np.repeat(1 / widths, widths), columns, starts), (len(rows), len(self.coupling.frozen)))

    def macs(self, alive: np.ndarray) -> int:
        inputs_left = np.where(self._depthwise, 1, 1 - self._inputs @ ~alive)
        outputs_left = 1 - self._outputs @ ~alive
        return round(self.total - self._macs @ (1 - inputs_left * outputs_left))

    def is_met(self, alive: np.ndarray) -> bool:
        return self.macs(alive) <= self.limit

    def take(self, alive: np.ndarray, steps: list[np.ndarray]) -> np.ndarray:
        """Remove the bundles of one step after another, until the budget is met or the steps run out."""
        macs = self.macs(alive)
        for floor in (OVERSHOOT * self.limit, 0):
            for removed in steps:
                if macs <= self.limit:
                    return alive
                trial = alive.copy()
                trial[removed] = False
                if (left := self.macs(trial)) >= floor:
                    alive, macs = trial, left
        return alive

    def main_obstacle(self) -> Op | None:
        """The operator that freezes the most MACs, taking all calls of one function together."""
        held: dict[Op, float] = {}
        for op, bundles in self.coupling.obstacles.items():
            if op.kind != "input" and len(bundles) > 1:
                without = np.ones_like(self.coupling.frozen)
                without[bundles] = False
                held[op] = self.total - self.macs(without)
        by_function: Counter[str] = Counter()
        for op, macs in held.items():
            by_function[op.attrs.get("function", op.kind)] += int(macs)
        blamed = (op for op in held if held[op] > 0)
        return max(blamed, key=lambda op: (by_function[op.attrs.get("function", op.kind)], held[op]), default=None)


def aligned_widths(size: int) -> range:
    """The sizes that a group can shrink to. Runtimes work in vectors of 8 or 16, and are slow on the remainder."""
    step = 16 if size >= 128 else 8 if size > 8 else max(1, size // 2)
    return range((size - 1) // step * step, 0, -step)


def nearest_width(size: int, share: float) -> int:
    return min((size, *aligned_widths(size)), key=lambda width: abs(width - share * size))


def _steps(groups: list[np.ndarray], ranking: Ranking, strongest: Signal, narrow: int = 0) -> list[np.ndarray]:
    """Each aligned cut that removes no stronger signal, in the order of the share of a group's live bundles lost."""
    steps = []
    for group in map(ranking.best_first, groups):
        live = max(1, int((ranking.signal[group] == Signal.VARYING).sum()))
        for size in aligned_widths(len(group)):
            if ranking.signal[group[size]] <= strongest:
                kept = min(1, size / live) / (2 if size < narrow else 1)
                steps.append((-kept, -size / len(group), group[size:]))
    steps.sort(key=lambda step: step[:2])
    return [removed for *_, removed in steps]


def without_dead(budget: Budget, groups: list[np.ndarray], ranking: Ranking) -> np.ndarray:
    """Which bundles stay when only dead ones go. Alignment gives way if that alone saves the live ones."""
    alive = np.ones_like(budget.coupling.frozen)
    for signal in (Signal.ZERO, Signal.CONSTANT):
        alive = budget.take(alive, _steps(groups, ranking, signal))
        all_but_best = (ranking.best_first(group)[1:] for group in groups)
        unaligned = budget.take(alive, [rest[ranking.signal[rest] <= signal] for rest in all_but_best])
        if budget.is_met(unaligned):
            return unaligned
    return alive


def to_budget(
    budget: Budget, groups: list[np.ndarray], ranking: Ranking, alive: np.ndarray, narrow: int = 0
) -> np.ndarray:
    """Which of the `alive` bundles stay. All groups shrink by about the same share, each losing its least important.

    A cut that leaves fewer than `narrow` channels waits until the other groups are at half of its share.
    """
    return budget.take(alive, _steps(groups, ranking, Signal.VARYING, narrow))


def to_width(coupling: Coupling, groups: list[np.ndarray], ranking: Ranking, share: float) -> np.ndarray:
    """Which bundles stay when each group keeps the aligned size nearest to `share` of itself."""
    alive = np.ones_like(coupling.frozen)
    for group in map(ranking.best_first, groups):
        alive[group[nearest_width(len(group), share) :]] = False
    return alive
