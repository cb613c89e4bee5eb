"""Micro-factorization. Each pair of an input and an output group inherits the best low-rank fit of its weights."""

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from compress.blocks import Micro
from compress.methods.editor import Editor, pass_through
from compress.methods.method import CommonOptions, Method, on_roles


class MicroOptions(CommonOptions):
    groups: PositiveInt = 2
    reduction: float = Field(default=2.0, gt=0)  # the input width over the hidden width


def _factorise(block: Micro, filters: Tensor) -> None:
    groups, squeeze, expand = block.groups, block.squeeze.conv.weight[..., 0, 0], block.expand.conv.weight[..., 0, 0]
    hidden = torch.arange(len(squeeze))
    place = hidden.view(groups, -1).T.flatten().argsort()  # where the shuffle sends each hidden channel
    width = len(hidden) // groups
    expand.zero_()
    for row, band in enumerate(filters.chunk(groups)):
        for column, tile in enumerate(band.chunk(groups, dim=1)):
            left, values, right = torch.linalg.svd(tile, full_matrices=False)
            own = hidden[(hidden // width == column) & (place // width == row)][: len(values)]
            squeeze[own] = right[: len(own)]
            expand.chunk(groups)[row][:, place[own] % width] = (left * values)[:, : len(own)]


def _swap(editor: Editor, options: MicroOptions) -> None:
    groups = options.groups
    for unit in editor.choose("expand"):
        inputs, outputs = unit.widths
        hidden = groups * max(1, round(inputs / options.reduction / groups))
        if inputs % groups or outputs % groups:
            editor.skipped[unit.name] = f"widths not divisible into {groups} groups"
            continue
        if hidden * (inputs + outputs) >= groups * inputs * outputs:
            editor.skipped[unit.name] = "a block would cost as much as the unit"
            continue
        filters = editor.filters(unit)
        block = editor.replace(unit, "micro", hidden=hidden, groups=groups)
        assert isinstance(block, Micro)
        if not options.from_scratch:
            _factorise(block, filters)
            pass_through(block.squeeze, filters.new_zeros(hidden), filters.new_ones(hidden))
            editor.inherit(unit, block.expand, torch.arange(outputs))


MICRO = Method(_swap, MicroOptions, on_roles("expand"))
