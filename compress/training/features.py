"""Distillation from the inside of the model that a student was made from.

A few logits say little about each image. The inputs of the expansions say far more, and are narrow enough to be cheap.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from compress.card import Card, card_of, example_for, set_card
from compress.graph.channels import is_dense
from compress.graph.ops import Op
from compress.graph.residuals import is_within
from compress.graph.trace import Graph, trace
from compress.graph.units import find_units, pooled_ops
from compress.methods.edits import Remove, Resize, Select

FIRST_LAYERS = (
    "",
    ".main.conv",
    ".squeeze.conv",
    ".block.main.conv",
    ".block.squeeze.conv",
)  # of a unit, or of the block in its place
SPREAD_IMAGES = 4  # enough for the variance of a whole map, which is slow to work out
MOST_CONVOLUTIONS = 8
POOLED_WEIGHT = 0.5


def _dense_convolutions(student: nn.Module, parent: nn.Module, graph: Graph) -> dict[str, int]:
    """For a network without expansions, the input widths of a few convolutions from all depths. Not the images'."""
    layers = [op.layer for op in graph.ops if op.kind == "conv" and graph.editable(op) and op.attrs["groups"] == 1][1:]
    own, theirs = dict(student.named_modules()), dict(parent.named_modules())
    shared = [name for name in layers if isinstance(own.get(name), nn.Conv2d) and isinstance(theirs[name], nn.Conv2d)]
    step = max(1, math.ceil(len(shared) / MOST_CONVOLUTIONS))
    return {name: theirs[name].in_channels for name in shared[::-step]}


@contextlib.contextmanager
def _inputs_noted(model: nn.Module, layers: Iterable[str], seen: dict[str, Tensor]) -> Iterator[None]:
    def note(name: str, layer: nn.Module, inputs: tuple[Tensor]) -> None:
        seen[name] = inputs[0]

    with contextlib.ExitStack() as hooks:
        for name in layers:
            hooks.enter_context(model.get_submodule(name).register_forward_pre_hook(partial(note, name)))
        yield


class Tapped(nn.Module):
    """Returns the model's outputs, and the inputs of some of its layers."""

    def __init__(self, model: nn.Module, layers: list[str]) -> None:
        super().__init__()
        self.model, self.layers = model, layers
        set_card(self, Card(preprocess=card_of(model).preprocess, trained="all"))

    def forward(self, x: Tensor) -> tuple[Any, list[Tensor]]:
        seen: dict[str, Tensor] = {}
        with _inputs_noted(self.model, self.layers, seen):
            return self.model(x), [seen[name] for name in self.layers]


def _output_layer(graph: Graph) -> Op | None:
    """That of a classifier. Its inputs describe the whole image, and mean the same at every input size."""
    last = next((op for op in reversed(graph.ops) if op.macs), None)
    return last if last and last in pooled_ops(graph) and is_dense(last) and graph.editable(last) else None


class Features:
    def __init__(self, student: nn.Module, parent: nn.Module) -> None:
        self.student, self.seen = student, dict[str, Tensor]()
        graph = trace(parent, example_for(parent).to(next(parent.parameters()).device))
        later = card_of(student).edits[len(card_of(parent).edits) :]
        units = [unit for unit in find_units(graph) if unit.role == "expand" and not unit.obstacle]
        widths = {unit.name: unit.widths[0] for unit in units} or _dense_convolutions(student, parent, graph)
        self.channels_last = {unit.name for unit in units if unit.conv.kind == "linear"}
        removed = [edit.layer for edit in later if isinstance(edit, Remove)]
        widths = {name: widths[name] for name in widths if not any(is_within(name, block) for block in removed)}
        self.pooled = None
        if any(isinstance(edit, Resize) for edit in later):
            widths = dict([*widths.items()][-1:])  # the earlier maps hold details that a smaller input lacks
            if last := _output_layer(graph):
                self.pooled, widths[last.layer] = last.layer, last.inputs[0].channels
        self.channels = {name: torch.arange(width) for name, width in widths.items()}
        self.moved: set[str] = set()
        units_of = {name + suffix: name for name in self.channels for suffix in FIRST_LAYERS}
        for edit in later:
            if isinstance(edit, Select) and edit.inputs and (name := units_of.get(edit.layer)):
                self.channels[name] = self.channels[name][list(edit.inputs)]
                self.moved.add(name)

    @property
    def layers(self) -> list[str]:
        return list(self.channels)

    def watching(self) -> contextlib.AbstractContextManager[None]:
        return _inputs_noted(self.student, self.layers, self.seen)

    def _missed(self, name: str, own: Tensor, wanted: Tensor) -> Tensor:
        if name in self.channels_last:
            own, wanted = own.movedim(-1, 1), wanted.movedim(-1, 1)
        if name in self.moved:
            self.channels[name] = self.channels[name].to(wanted.device)  # once: a CUDA graph cannot hold the copy
            wanted = wanted.index_select(1, self.channels[name])
        if own.shape[2:] != wanted.shape[2:]:
            wanted = nn.functional.interpolate(wanted, own.shape[2:], mode="bilinear")
        variance = wanted.var(dim=0, correction=0).mean() if name == self.pooled else wanted[:SPREAD_IMAGES].var()
        return nn.functional.mse_loss(own, wanted) / (variance + 1e-3 * wanted[0].square().mean() + 1e-6)

    def loss(self, wanted: list[Tensor]) -> Tensor | float:
        """The share of the parent's variance that the student missed in its last call: the mean over the maps, plus
        that of the pooled features."""
        pairs = zip(self.layers, wanted, strict=True)
        missed = {name: self._missed(name, self.seen.pop(name).float(), theirs.float()) for name, theirs in pairs}
        pooled = missed.pop(self.pooled) if self.pooled else 0
        return sum(missed.values()) / max(1, len(missed)) + POOLED_WEIGHT * pooled
