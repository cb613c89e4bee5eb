"""A plan: a method for each layer."""

from collections import defaultdict
from glob import escape
from typing import Annotated, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from compress.card import Record, card_of, update_card
from compress.methods import METHODS, Options, apply_method, check_options
from compress.methods.editor import Editor
from compress.methods.refit import Lineage, refit

KIND, FILE = "compress-plan", "plan.json"


class Step(Record, extra="allow"):
    """Any further keys are the method's own options."""

    layer: str
    method: str
    keep: float | None = None  # l1: the share of the layer's channels that stay

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_options(self.method, self.options())
        return self

    @property
    def title(self) -> str:
        settings = "".join(f", {name} {value}" for name, value in sorted((self.model_extra or {}).items()))
        return self.method + (f" to {self.keep:.0%}" if self.keep else "") + settings

    def options(self, *layers: str) -> Options:
        settings = self.model_dump(exclude={"layer", "method"})
        return Options.model_validate(settings | {"layers": tuple(map(escape, layers or (self.layer,)))})


class Plan(Record):
    steps: Annotated[list[Step], Field(min_length=1)]


def candidates(editor: Editor) -> dict[str, list[Step]]:
    """For each unit that can be swapped, the steps that the methods offer to the search."""
    return {
        unit.name: [
            Step(layer=unit.name, method=name, **settings)
            for name, method in METHODS.items()
            for settings in method.candidates(editor, unit)
        ]
        for unit in editor.choose("all")
        if unit.conv.kind == "conv"  # the search times its candidates on channels-first maps
    }


def _chain(earlier: Lineage, later: Lineage) -> Lineage:
    """Trace each layer's channels back through two rounds of edits."""
    chained = Lineage()
    for layer, (parent, channels) in later.items():
        if parent in earlier:
            origin, parent_channels = earlier[parent]
            chained[layer] = origin, parent_channels[channels]
    return chained


@torch.no_grad()
def apply_plan(model: nn.Module, plan: Plan, example: Tensor, images: Tensor | None = None) -> nn.Module:
    """A copy with every step made, pruning first, and then refitted once to `model`."""
    alike: dict[str, list[Step]] = defaultdict(list)
    for step in sorted(plan.steps, key=lambda step: step.keep is None):
        alike[step.title].append(step)
    changed, lineage = model, Lineage()
    for steps in alike.values():
        options = steps[0].options(*(step.layer for step in steps))
        editor = apply_method(changed, steps[0].method, example, options)
        lineage = editor.lineage if changed is model else _chain(lineage, editor.lineage)
        changed = editor.model
    update_card(changed, methods=(*card_of(model).methods, "plan"))
    if images is not None:
        refit(changed, model, lineage, images)
    return changed
