"""Every change that the search could make to a model: what each saves, and what it damages."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from compress.card import example_for
from compress.console import progress
from compress.errors import UserError
from compress.graph.copying import float_copy
from compress.graph.residuals import is_within
from compress.graph.trace import Graph, trace
from compress.methods.budget import to_width
from compress.methods.editor import Editor
from compress.methods.grey import COLOURS
from compress.methods.plan import Plan, Step, apply_plan, candidates
from compress.methods.prune import Evidence, groups_by_writer
from compress.workflows.search.costs import (
    INPUTS_LOST,
    OUTPUTS_LOST,
    REMOVED,
    ROWS,
    SAVED,
    CostModel,
    cost_of,
    layers_of,
)
from compress.workflows.search.solver import Forecast, Option, descend, frontier
from compress.workflows.search.subject import outputs_for

JUDGED, FEWEST_JUDGED = 0.125, 32  # of the images: kept apart, to measure damage on
QUICK_REFIT = 0.125  # of the others: what each candidate is refitted on
PROBED_SHARES = (0.6, 0.25)  # the widths at which a layer's damage is measured
# The share of a smaller input's damage that counts. Training undoes more of it than of a lost block's or channel's.
RESIZE_WEIGHT = 0.5
OWN_LEVERS = ("resize", "grey", "drop", "prune")  # every other method swaps in one of the papers' blocks
UNITS_FOR_BLOCKS = 3  # the dearest: on the others, a block saves too little to be worth judging


@dataclass
class Survey:
    model: nn.Module
    images: Tensor  # from training
    damage: Callable[[Any, Any], float]

    def __post_init__(self) -> None:
        count = len(self.images)
        judged = max(1, int(JUDGED * count), min(FEWEST_JUDGED, count // 2))
        self.fitting, self.judged = self.images[judged:], self.images[:judged]
        self.example = example_for(self.model)

    @cached_property
    def editor(self) -> Editor:
        return Editor(float_copy(self.model), self.example, images=self.fitting)

    @cached_property
    def graph(self) -> Graph:
        """As deployed."""
        return trace(self.editor.model, self.example)

    @cached_property
    def evidence(self) -> Evidence:
        return Evidence.gather(self.editor)

    @cached_property
    def _offered(self) -> dict[str, list[Step]]:
        """By method, with all of the papers' blocks as one."""
        found = defaultdict(list)
        for step in candidates(self.editor):
            found[step.method if step.method in OWN_LEVERS else "block"].append(step)
        return found

    @cached_property
    def _wanted(self) -> Any:
        return outputs_for(self.editor.model, self.judged)

    def build(self, steps: list[Step], images: Tensor | None = None) -> nn.Module:
        """Refitted on `images`, if there are any."""
        return apply_plan(self.editor.model, Plan(steps=steps), self.example, images, self.evidence)

    def _try(self, step: Step, refitted: bool = True) -> tuple[Graph, float] | None:
        """The changed model at its own size, and its damage. None if the model cannot take the step."""
        images = self.fitting[: max(8, int(QUICK_REFIT * len(self.fitting)))] if refitted else None
        try:
            changed = self.build([step], images)
        except UserError:  # such as widths that Micro cannot divide
            return None
        damage = self.damage(outputs_for(changed, self.judged), self._wanted)
        return (trace(changed, example_for(changed)), damage) if np.isfinite(damage) else None

    def _effect(self, row: int, module: str, share: float = 1.0) -> np.ndarray:
        effect = np.zeros((len(ROWS), len(layers_of(self.graph))))
        effect[row] = [share * is_within(op.layer, module) for op in layers_of(self.graph)]
        return effect

    def _removals(self, step: Step) -> Iterator[Option]:
        if tried := self._try(step):
            yield Option(step, self._effect(REMOVED, step.layer), tried[1])

    def _blocks(self, costs: CostModel, step: Step) -> Iterator[Option]:
        if tried := self._try(step):
            before, after = (
                cost_of([op for op in layers_of(graph) if is_within(op.layer, step.layer)], costs.prices)
                for graph in (self.graph, tried[0])
            )
            yield Option(step, self._effect(SAVED, step.layer, 1 - after / before), tried[1])

    def _grey(self, step: Step) -> Iterator[Option]:
        if tried := self._try(step):
            yield Option(step, self._effect(INPUTS_LOST, step.layer, 1 - 1 / COLOURS), tried[1])

    def _stream(self, step: Step) -> Iterator[Option]:
        """A stream of shuffles keeps other channels at each width, so each is measured."""
        if tried := self._try(step):
            before, after = (
                np.array([(op.inputs[0].channels, op.channels) for op in layers_of(graph)])
                for graph in (self.graph, tried[0])
            )
            effect = np.zeros((len(ROWS), len(before)))
            effect[[INPUTS_LOST, OUTPUTS_LOST]] = 1 - (after / before).T
            yield Option(step, effect, tried[1])

    def _widths(self, groups: list[np.ndarray], steps: list[Step]) -> Iterator[Option]:
        """Elimination gives the next layers' error at every width, and a few widths show what that does in the end."""
        coupling, ranking = self.editor.coupling, self.evidence.ranking(self.editor.coupling)
        coupled = {op.layer: op for op in coupling.layers}
        layers = [coupled.get(op.layer) for op in layers_of(self.graph)]
        gone = [~to_width(coupling, groups, ranking, step.keep or 1) for step in steps]
        errors = [sum(ranking.importance[group[own[group]]].max(initial=0) for group in groups) for own in gone]
        probes = sorted({int(np.argmin([abs((step.keep or 1) - share) for step in steps])) for share in PROBED_SHARES})
        known_errors, known_damage = [0.0], [0.0]
        for place in probes:
            tried = self._try(steps[place], refitted=False)
            if not tried or sum(op.macs for op in tried[0].ops) >= sum(op.macs for op in self.graph.ops):
                return  # its width is written into the model's code
            known_errors.append(errors[place])
            known_damage.append(max(tried[1], known_damage[-1]))
        for step, own, error in zip(steps, gone, errors, strict=True):
            effect = np.zeros((len(ROWS), len(layers)))
            effect[INPUTS_LOST] = [own[coupling.bundles[op.inputs[0]]].mean() if op else 0 for op in layers]
            effect[OUTPUTS_LOST] = [own[coupling.bundles[op]].mean() if op else 0 for op in layers]
            beyond = max(1.0, error / max(known_errors[-1], 1e-30))
            yield Option(step, effect, float(np.interp(error, known_errors, known_damage)) * beyond)

    def _options(self, costs: CostModel) -> list[Option]:
        groups = groups_by_writer(self.editor, self.editor.coupling)
        widths = {layer: [step for step in self._offered["prune"] if step.layer == layer] for layer in groups}
        streams = [step for layer in self.editor.streams for step in widths.pop(layer, [])]
        names = (op.layer for op in layers_of(self.graph))
        shares = dict(zip(names, costs.terms.sum(axis=0) * costs.scales, strict=True))
        units = dict.fromkeys(step.layer for step in self._offered["block"])
        dearest = sorted(units, key=shares.__getitem__)[-UNITS_FOR_BLOCKS:]
        work: list[Callable[[], Iterator[Option]]] = [
            *(partial(self._removals, step) for step in self._offered["drop"]),
            *(partial(self._grey, step) for step in self._offered["grey"]),
            *(partial(self._stream, step) for step in streams),
            *(partial(self._widths, groups[layer], steps) for layer, steps in widths.items() if steps),
            *(partial(self._blocks, costs, step) for step in self._offered["block"] if step.layer in dearest),
        ]
        return [option for judge in progress(work, "Judging changes") for option in judge()]

    @torch.no_grad()
    def forecasts(self, costs: CostModel) -> list[Forecast]:
        """The least damaging plan at each cost, the dearest first."""
        options = self._options(costs)
        found = list(descend(costs, options))
        for step in progress(self._offered["resize"], "Judging input sizes"):
            tried = self._try(step)
            if tried and len(layers_of(tried[0])) == len(layers_of(self.graph)):
                graph, damage = tried[0], RESIZE_WEIGHT * tried[1]
                for each in descend(costs.resized(graph), options):
                    together = math.hypot(damage, each.damage)  # once trained, the larger hides most of the smaller
                    found.append(Forecast(steps=[step, *each.steps], share=each.share, damage=together))
        return frontier(found)

    def smallest(self) -> list[Step]:
        """The cheapest plan, whatever it damages. It needs no trained weights."""
        removed = self._offered["drop"]
        narrowest = {step.layer: step for step in self._offered["prune"]}.values()
        left = [step for step in narrowest if not any(is_within(step.layer, block.layer) for block in removed)]
        return [*self._offered["resize"][-1:], *removed, *left]
