"""Following numbered channels through the operators that rearrange elements."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from compress.graph.ops import Op

REARRANGING = ("concat", "select", "flatten", "reshape", "move")
UNLABELLED = -1  # an element of a constant, or of padding


@dataclass(frozen=True)
class Labels:
    """A number for each channel of a tensor, whose channels run along `axis`."""

    axis: int
    values: np.ndarray

    def spread_over(self, shape: tuple[int, ...]) -> Tensor:
        sides = [-1 if axis == self.axis else 1 for axis in range(len(shape))]
        return torch.from_numpy(self.values).double().view(sides).expand(shape)  # some paddings take only floats


def broadcasts(op: Op, source: Labels | None) -> bool:
    """Whether `op` only spreads a single channel, which it can do across any number of them."""
    return op.attrs.get("function") in ("expand", "broadcast_to") and source is not None and len(source.values) == 1


def rearrange(op: Op, inputs: list[Labels | None]) -> Tensor:
    """The label of each element that `op` gives out. An axis along which they are all alike has a side of 1."""
    if op.kind in ("concat", "select") and all(labels and labels.axis == 1 for labels in inputs):
        shapes = [(1, source.shape[1], *[1] * len(source.shape[2:])) for source in op.inputs]
    else:
        shapes = [source.shape for source in op.inputs]
    tensors = [
        labels.spread_over(shape) if labels else torch.full(shape, UNLABELLED, dtype=torch.float64)
        for labels, shape in zip(inputs, shapes, strict=True)
    ]
    match op.kind:
        case "concat":
            result = torch.cat(tensors, dim=1)
        case "select":
            result = tensors[0][:, op.attrs["index"]]
        case "move":
            result = op.attrs["apply"](*(tensor.contiguous() for tensor in tensors))
        case _:
            result = tensors[0].reshape(op.shape)
    for axis in range(result.ndim):
        first = result.narrow(axis, 0, min(1, result.shape[axis]))
        if (result == first).all():
            result = first
    return result.long()


def channel_axis(op: Op, elements: Tensor) -> int:
    """Where the labels of `elements` vary along several axes, the one whose side follows the width of the input."""
    if op.attrs.get("function") == "pixel_shuffle":
        return elements.ndim - 3
    variety = [len(_rows(elements, axis).amax(dim=1).unique()) for axis in range(elements.ndim)]
    if max(variety) == 1:
        return min(op.axis, elements.ndim - 1)
    if op.attrs.get("function") == "reshape":  # view(n, groups, -1, h, w) is the usual way to form groups
        return max(axis for axis, count in enumerate(variety) if count > 1)
    return variety.index(max(variety))


def _rows(elements: Tensor, axis: int) -> Tensor:
    return elements.movedim(axis, 0).reshape(elements.shape[axis], -1)


def by_channel(op: Op, elements: Tensor, axis: int) -> np.ndarray:
    """A row for each channel of `op`, with the labels of its elements."""
    return _rows(elements, axis).expand(op.shape[axis], -1).numpy()
