"""Micro-factorization. Each pair of an input and an output group inherits the best low-rank fit of its weights."""

import torch
from torch import Tensor

from compress.blocks import Micro
from compress.graph.units import Unit
from compress.methods.base import Surgery, pass_through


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


def swap(surgery: Surgery, units: list[Unit]) -> None:
    groups = surgery.options.groups
    for unit in units:
        inputs, outputs = unit.widths
        hidden = groups * max(1, round(inputs / surgery.options.reduction / groups))
        if inputs % groups or outputs % groups:
            surgery.skipped[unit.name] = f"widths not divisible into {groups} groups"
            continue
        if hidden * (inputs + outputs) >= groups * inputs * outputs:
            surgery.skipped[unit.name] = "a block would cost as much as the unit"
            continue
        filters = surgery.model.get_parameter(f"{unit.name}.weight").flatten(1)
        block = surgery.replace(unit, "micro", hidden=hidden, groups=groups)
        assert isinstance(block, Micro)
        if not surgery.options.from_scratch:
            _factorise(block, filters)
            pass_through(block.squeeze, filters.new_zeros(hidden), filters.new_ones(hidden))
            surgery.hand_over(unit, "expand", torch.arange(outputs))
