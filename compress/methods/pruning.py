"""Removing coupled channels, in aligned steps, down to a budget of MACs."""

import contextlib
import copy
from collections.abc import Callable

import numpy as np

from compress.errors import UserError
from compress.graph.channels import Coupling, couple
from compress.graph.trace import trace
from compress.methods.base import Surgery

OVERSHOOT = 0.985  # a step that would land further below the budget waits while a smaller one may still do


def _widths(size: int) -> range:
    """The sizes that a group can shrink to. Runtimes work in vectors of 8 or 16, and are slow on the remainder."""
    step = 16 if size >= 128 else 8 if size > 8 else max(1, size // 2)
    return range((size - 1) // step * step, 0, -step)


def macs_with(coupling: Coupling, alive: np.ndarray, total: int) -> float:
    """What is left of `total` MACs when only the `alive` bundles remain."""
    for op in coupling.layers:
        if op.macs:
            inputs = 1 if op.depthwise else alive[coupling.bundles[op.inputs[0]]].mean()
            total -= op.macs * (1 - inputs * alive[coupling.bundles[op]].mean())
    return total


def ranked(group: np.ndarray, worth: np.ndarray) -> np.ndarray:
    return group[np.argsort(-worth[group], kind="stable")]


def to_budget(surgery: Surgery, coupling: Coupling, groups: list[np.ndarray], worth: np.ndarray) -> np.ndarray:
    """Which bundles stay. All groups shrink by about the same share, each losing its least worthy bundles."""
    assert surgery.options.macs is not None
    total = sum(op.macs for op in surgery.graph.ops)
    steps = []
    for group in groups:
        order = ranked(group, worth)
        # Dead channels go first, whatever share of their group they are.
        steps += [(worth[order[size]] > 0, -size / len(group), order[size:]) for size in _widths(len(group))]
    steps.sort(key=lambda step: step[:2])
    alive, budget, macs = np.ones_like(coupling.frozen), surgery.options.macs * total, float(total)
    for floor in (OVERSHOOT * budget, 0):
        for *_, removed in steps:
            if macs > budget:
                trial = alive.copy()
                trial[removed] = False
                if (left := macs_with(coupling, trial, total)) >= floor:
                    alive, macs = trial, left
    return alive


def to_width(coupling: Coupling, groups: list[np.ndarray], share: float) -> np.ndarray:
    """Which bundles stay when each group keeps the aligned size nearest to `share` of itself."""
    alive = np.ones_like(coupling.frozen)
    for group in groups:
        alive[group[min((len(group), *_widths(len(group))), key=lambda size: abs(size - share * len(group))) :]] = False
    return alive


def reaches_budget(surgery: Surgery, coupling: Coupling, alive: np.ndarray) -> bool:
    total = sum(op.macs for op in surgery.graph.ops)
    return macs_with(coupling, alive, total) <= (surgery.options.macs or 1) * total + 1


def scoped_groups(surgery: Surgery, coupling: Coupling, layers: set[str] | None = None) -> list[np.ndarray]:
    """The groups that come out of these convolutions, or by default of any in the model's scope."""
    wanted = np.zeros_like(coupling.frozen)
    for op in coupling.layers:
        if op.macs and not op.depthwise and (surgery.in_scope(op.layer) if layers is None else op.layer in layers):
            wanted[coupling.bundles[op]] = True
    return [group for group in coupling.groups() if wanted[group[0]]]


def _remove(surgery: Surgery, coupling: Coupling, alive: np.ndarray) -> None:
    for op in coupling.layers:
        masks = [alive[coupling.bundles[each]] for each in (op.inputs[0], op)]
        inputs, outputs = (None if mask.all() else np.flatnonzero(mask).tolist() for mask in masks)
        if inputs or outputs:
            surgery.select(op.layer, inputs, outputs)


def prune(surgery: Surgery, decide: Callable[[Coupling], np.ndarray]) -> None:
    """Remove the bundles that `decide` does not keep. If the model's own code then fails, spare what it reshapes."""
    for through_reshapes in (True, False):
        coupling = couple(surgery.graph, through_reshapes=through_reshapes)
        alive = decide(coupling)
        if not reaches_budget(surgery, coupling, alive):
            total = sum(op.macs for op in surgery.graph.ops)
            raise UserError(
                f"Pruning these layers cannot go below {macs_with(coupling, alive, total) / total:.2f} of the MACs, "
                f"and the budget is {surgery.options.macs:.2f}. Raise --macs, or choose more --layers."
            )
        trial = copy.copy(surgery)
        trial.model, trial.lineage = copy.deepcopy(surgery.model), dict(surgery.lineage)
        _remove(trial, coupling, alive)
        with contextlib.suppress(UserError):
            outputs = trace(trial.model, surgery.example, training_outputs=True).outputs
            if [op.shape for op in outputs] == [op.shape for op in surgery.graph.outputs]:
                _remove(surgery, coupling, alive)
                return
    raise UserError("This model cannot be pruned: its forward() has layer widths written into it.")
