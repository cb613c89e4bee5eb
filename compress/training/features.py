"""Distillation from the inside of the model that a student was made from.

A few logits say little about each image. The inputs of the expansions say far more, and are narrow enough to be cheap.
"""

import contextlib
import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from compress.card import card_of, example_for
from compress.graph.trace import Graph, trace
from compress.graph.units import find_units
from compress.methods.edits import Select

FIRST_LAYERS = (
    "",
    ".main.conv",
    ".squeeze.conv",
    ".block.main.conv",
    ".block.squeeze.conv",
)  # of a unit, or of the block in its place
SPREAD_IMAGES = 4  # enough for the variance of a whole map, which is slow to work out
MOST_CONVOLUTIONS = 8


def _dense_convolutions(student: nn.Module, parent: nn.Module, graph: Graph) -> dict[str, int]:
    """For a network without expansions, the input widths of a few convolutions from all depths. Not the images'."""
    layers = [op.layer for op in graph.ops if op.kind == "conv" and graph.editable(op) and op.attrs["groups"] == 1][1:]
    own, theirs = dict(student.named_modules()), dict(parent.named_modules())
    shared = [name for name in layers if isinstance(own.get(name), nn.Conv2d) and isinstance(theirs[name], nn.Conv2d)]
    step = max(1, math.ceil(len(shared) / MOST_CONVOLUTIONS))
    return {name: theirs[name].in_channels for name in shared[::-step]}


class Features:
    def __init__(self, student: nn.Module, parent: nn.Module) -> None:
        self.models, self.seen = (student, parent), (dict[str, Tensor](), dict[str, Tensor]())
        example = example_for(parent).to(next(parent.parameters()).device)
        graph = trace(parent, example)
        units = [unit for unit in find_units(graph) if unit.role == "expand" and not unit.obstacle]
        widths = {unit.name: unit.widths[0] for unit in units} or _dense_convolutions(student, parent, graph)
        self.channels = {name: torch.arange(width, device=example.device) for name, width in widths.items()}
        self.channels_last = {unit.name for unit in units if unit.conv.kind == "linear"}
        self.moved: set[str] = set()
        units_of = {name + suffix: name for name in self.channels for suffix in FIRST_LAYERS}
        for edit in card_of(student).edits[len(card_of(parent).edits) :]:
            if isinstance(edit, Select) and edit.inputs and (name := units_of.get(edit.layer)):
                self.channels[name] = self.channels[name][list(edit.inputs)]
                self.moved.add(name)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        def note(seen: dict[str, Tensor], name: str, _: nn.Module, inputs: tuple[Tensor]) -> None:
            seen[name] = inputs[0]

        with contextlib.ExitStack() as hooks:
            for model, seen in zip(self.models, self.seen, strict=True):
                for name in self.channels:
                    hooks.enter_context(model.get_submodule(name).register_forward_pre_hook(partial(note, seen, name)))
            yield

    def loss(self) -> Tensor | float:
        """The mean share of the parent's variance that the student missed, in the last call of both."""
        shares = []
        for name, channels in self.channels.items():
            own, wanted = self.seen[0].pop(name).float(), self.seen[1].pop(name).float()
            if name not in self.channels_last:
                own, wanted = own.permute(0, 2, 3, 1), wanted.permute(0, 2, 3, 1)  # in the order of their memory
            if name in self.moved:
                wanted = wanted.gather(3, channels.expand_as(own))
            shares.append(nn.functional.mse_loss(own, wanted) / (wanted[:SPREAD_IMAGES].var() + 1e-6))
        return sum(shares) / max(1, len(shares))
