"""A plan: a method for each layer."""

from collections import defaultdict
from glob import escape
from typing import Self

import torch
from pydantic import model_validator
from torch import Tensor, nn

from compress.card import Record, card_of, preprocess_of, update_card
from compress.graph.copying import copy_model
from compress.methods import METHODS, Options, apply_method, check_options, input_for
from compress.methods.editor import Editor
from compress.methods.prune import Evidence, prune_layers
from compress.methods.refit import Lineage, refit

KIND, FILE = "compress-plan", "plan.json"


class Step(Record, extra="allow"):
    """Any further keys are the method's own options."""

    layer: str  # empty for resize
    method: str
    keep: float | None = None  # l1 and prune: the share of the layer's channels that stay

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
    steps: list[Step]  # none, where a search has kept the original


def candidates(editor: Editor) -> list[Step]:
    """The steps that the methods offer to the search."""
    return [
        Step(layer=layer, method=name, **settings)
        for name, method in METHODS.items()
        for layer, offered in method.candidates(editor).items()
        for settings in offered
    ]


def _chain(earlier: Lineage, later: Lineage) -> Lineage:
    """Trace each layer's channels back through two rounds of edits."""
    chained = Lineage()
    for layer, (parent, channels) in later.items():
        if parent in earlier:
            origin, parent_channels = earlier[parent]
            chained[layer] = origin, parent_channels[channels]
    return chained


def _restructured(
    model: nn.Module, steps: list[Step], example: Tensor, images: Tensor | None, evidence: Evidence | None
) -> tuple[nn.Module, Lineage]:
    """Pruning comes first, and blocks take the widths that it leaves."""
    editor = Editor(copy_model(model), example, images=images)
    if shares := {step.layer: step.keep or 1.0 for step in steps if step.method == "prune"}:
        prune_layers(editor, shares, evidence)
    changed, lineage = editor.model, editor.lineage
    alike: dict[str, list[Step]] = defaultdict(list)
    for step in sorted(steps, key=lambda step: (step.keep is None, step.method != "drop")):
        if step.method != "prune":
            alike[step.title].append(step)
    for group in alike.values():
        editor = apply_method(changed, group[0].method, example, group[0].options(*(step.layer for step in group)))
        changed, lineage = editor.model, _chain(lineage, editor.lineage)
    return changed, lineage


@torch.no_grad()
def apply_plan(
    model: nn.Module, plan: Plan, example: Tensor, images: Tensor | None = None, evidence: Evidence | None = None
) -> nn.Module:
    """A copy with every step made, and refitted on `images`. `evidence` spares gathering it from them again."""
    if not plan.steps:
        return copy_model(model)
    methods, preprocess = card_of(model).methods, input_for(model, example)
    for step in plan.steps:
        if step.method == "resize":
            model = apply_method(model, step.method, example, step.options(), images).model
            preprocess = preprocess_of(model)
    if steps := [step for step in plan.steps if step.method != "resize"]:
        parent, (model, lineage) = model, _restructured(model, steps, example, images, evidence)
        if images is not None:
            refit(model, parent, lineage, images)
    update_card(model, methods=(*methods, "plan"), preprocess=preprocess, precision="fp32", runtime=None)
    return model
