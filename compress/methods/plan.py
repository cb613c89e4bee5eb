"""A plan: a method for each layer."""

from collections import defaultdict
from glob import escape
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from compress.card import Record, card_of, update_card
from compress.methods import operate
from compress.methods.base import Options
from compress.methods.refit import refit

KIND, FILE = "compress-plan", "plan.json"


class Step(Record):
    layer: str
    method: str
    keep: float | None = None  # l1: the share of the layer's channels that stay

    @property
    def title(self) -> str:
        return self.method + (f" to {self.keep:.0%}" if self.keep else "")

    def options(self, *layers: str) -> Options:
        return Options(layers=tuple(map(escape, layers or (self.layer,))), keep=self.keep)


class Plan(Record):
    steps: Annotated[list[Step], Field(min_length=1)]


@torch.no_grad()
def apply_plan(model: nn.Module, plan: Plan, example: Tensor, images: Tensor | None = None) -> nn.Module:
    """A copy with every step made, pruning first, and then refitted once to `model`."""
    alike: dict[str, list[Step]] = defaultdict(list)
    for step in sorted(plan.steps, key=lambda step: step.keep is None):
        alike[step.title].append(step)
    changed, lineage = model, dict[str, tuple[str, Tensor]]()
    for steps in alike.values():
        surgery = operate(changed, steps[0].method, example, steps[0].options(*(step.layer for step in steps)))
        if changed is not model:  # trace each layer's channels back through the earlier surgeries
            known = ((layer, lineage[name], own) for layer, (name, own) in surgery.lineage.items() if name in lineage)
            surgery.lineage = {layer: (origin, channels[own]) for layer, (origin, channels), own in known}
        changed, lineage = surgery.model, surgery.lineage
    update_card(changed, methods=(*card_of(model).methods, "plan"))
    if images is not None:
        refit(changed, model, lineage, images)
    return changed
