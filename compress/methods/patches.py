"""A convolution, a transposed one or a linear layer as a matrix product, at a sample of its output positions."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from compress.graph.ops import Op

POSITIONS = 12_000  # sampled per layer


def _positions(grid: tuple[int, ...]) -> tuple[Tensor, ...]:
    """The same random coordinates for any two grids of one size."""
    order = torch.randperm(math.prod(grid), generator=torch.Generator().manual_seed(0))
    return torch.unravel_index(order[:POSITIONS], grid)


def sample_positions(channels_last: Tensor) -> Tensor:
    return channels_last[_positions(channels_last.shape[:-1])]


def sample_outputs(layer: Any, output: Tensor) -> Tensor:
    """Positions × channels, without the layer's bias."""
    sampled = sample_positions(output if isinstance(layer, nn.Linear) else output.movedim(1, -1))
    return sampled if layer.bias is None else sampled - layer.bias


def _taps(op: Op, axis: int, outputs: Tensor, side: int) -> list[tuple[Tensor, Tensor]]:
    """For each tap along one axis of the kernel, the input that it reads for each output, and whether there is one."""
    stride, padding, dilation = (op.attrs[name][axis] for name in ("stride", "padding", "dilation"))
    taps = []
    for tap in range(op.attrs["weight"].shape[2 + axis]):
        offset = tap * dilation - padding
        if op.kind == "conv_transpose":  # input i writes to output i × stride + offset
            inputs, between = (outputs - offset) // stride, (outputs - offset) % stride != 0
            inputs = inputs.masked_fill(between, -1)
        else:
            inputs = outputs * stride + offset
        taps.append((inputs.clamp(0, side - 1), (inputs >= 0) & (inputs < side)))
    return taps


def patches(op: Op, x: Tensor) -> Tensor:
    """What the layer's filters see: groups × positions × inputs of a filter."""
    if op.kind == "linear":
        return sample_positions(x)[None]
    image, row, column = _positions((len(x), *op.shape[2:]))
    row_taps, column_taps = _taps(op, 0, row, x.shape[2]), _taps(op, 1, column, x.shape[3])
    seen = x.new_empty(len(image), x.shape[1], len(row_taps), len(column_taps))
    for i, (rows, rows_inside) in enumerate(row_taps):
        for j, (columns, columns_inside) in enumerate(column_taps):
            inside = (rows_inside & columns_inside).to(x.device)
            seen[:, :, i, j] = x[image, :, rows, columns] * inside[:, None]
    return seen.view(len(image), op.attrs["groups"], -1).transpose(0, 1)


def _by_output(op: Op) -> Tensor:
    """A view of the weight, with the axes: group, output, input, and the kernel's."""
    by_group = op.attrs["weight"].unflatten(0, (op.attrs["groups"], -1))
    return by_group.transpose(1, 2) if op.kind == "conv_transpose" else by_group


def filters_of(op: Op) -> Tensor:
    """Groups × outputs × inputs of a filter."""
    return _by_output(op).flatten(2)


def set_filters(op: Op, filters: Tensor) -> None:
    weight = _by_output(op)
    weight.copy_(filters.reshape(weight.shape))
