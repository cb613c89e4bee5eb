"""The least damage at each cost: at most one option for each layer, taken in the order of damage for each saving."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from compress.card import Record
from compress.graph.residuals import is_within
from compress.methods.plan import Step
from compress.workflows.search.costs import ROWS, CostModel

LEAST_SAVING = 1e-6


@dataclass(frozen=True)
class Option:
    step: Step
    effect: np.ndarray
    damage: float


class Forecast(Record):
    """A plan, with what is expected of it before it is tried."""

    steps: list[Step]
    share: float  # of the original's cost
    damage: float  # of its steps together


def _replaces(new: Step, old: Step) -> bool:
    if new.method == "drop":
        return is_within(old.layer, new.layer)
    return old.layer == new.layer and (old.method == "grey") == (new.method == "grey")  # which spares the outputs


def descend(costs: CostModel, options: list[Option]) -> Iterator[Forecast]:
    """Ever cheaper plans, from the empty one. A saving depends on the widths around it, so each is worked out anew."""
    shape = len(options), len(ROWS), costs.terms.shape[1]
    effects = np.array([option.effect for option in options]).reshape(shape)
    damages = np.array([option.damage for option in options])
    replaces = np.array([[_replaces(new.step, old.step) for old in options] for new in options], dtype=bool)
    taken = np.zeros(len(options), dtype=bool)
    while True:
        effect = effects[taken].sum(axis=0)
        share = float(costs.share(effect))
        steps = [option.step for option, chosen in zip(options, taken, strict=True) if chosen]
        yield Forecast(steps=steps, share=share, damage=float(damages[taken].sum()))
        if not options:
            return
        undone = replaces[:, taken].astype(float)
        savings = share - costs.share(effect + effects - np.tensordot(undone, effects[taken], axes=1))
        inside_removed = replaces[taken & [option.step.method == "drop" for option in options]].any(axis=0)
        useful = (savings > LEAST_SAVING) & ~inside_removed
        if not useful.any():
            return
        rates = (damages - undone @ damages[taken]) / savings.clip(min=LEAST_SAVING)
        best = np.where(useful, rates, np.inf).argmin()
        taken &= ~replaces[best]
        taken[best] = True


def frontier(forecasts: Iterable[Forecast]) -> list[Forecast]:
    """Those that no other beats in both cost and damage, the dearest first."""
    kept: list[Forecast] = []
    for forecast in sorted(forecasts, key=lambda each: (each.share, each.damage)):
        if forecast.steps and (not kept or forecast.damage < kept[-1].damage):
            kept.append(forecast)
    return kept[::-1]
