"""Lowering the operators that compute nothing."""

import numpy as np
import torch

from compress.graph.ops import Op
from compress.runtimes.native.lowering.tensors import Tensors, handles
from compress.runtimes.native.lowering.views import View
from compress.runtimes.native.node import Input
from compress.runtimes.native.operators.elementwise import Constant


def is_absorbed(op: Op) -> bool:
    """A border becomes the padding of the windows that read it, and a flattened map the window of a linear layer."""

    def absorbs(user: Op) -> bool:
        if op.kind == "flatten":
            return user.kind == "linear" and op.shape[0] == 1
        if user.kind == "pool" and user.attrs["function"] == "max":
            return op.attrs["value"] == -np.inf
        return user.kind in ("conv", "pool") and op.attrs["value"] == 0

    return op.kind in ("pad", "flatten") and bool(op.users) and all(map(absorbs, op.users))


@handles("input")
def _input(tensors: Tensors, op: Op) -> None:
    _, channels, height, width = op.shape
    tensors.put(op, View.of(Input(inputs=[], shape=(height, width, channels), planar=True)))


@handles("constant")
def _constant(tensors: Tensors, op: Op) -> None:
    """Its reader knows the best form for it."""


@handles("reshape", "flatten")
def _reshape(tensors: Tensors, op: Op) -> None:
    (source,) = op.inputs
    if op.kind == "reshape" and tensors.has_view(source, op.axis):
        tensors.put(op, tensors.view(source, op.axis), op.axis)
    else:
        tensors.put_addresses(op, tensors.addresses(source))


@handles("select")
def _select(tensors: Tensors, op: Op) -> None:
    (source,), index = op.inputs, op.attrs["index"]
    if tensors.has_view(source, 1):
        tensors.put(op, tensors.view(source, 1).select(index))
    else:
        tensors.put_addresses(op, tensors.addresses(source)[:, index])


@handles("concat")
def _concat(tensors: Tensors, op: Op) -> None:
    """Beside whole channels, the rest is copied now, or else those would be copied with it later."""
    if viewed := [source for source in op.inputs if tensors.has_view(source, 1)]:
        size = tensors.view(viewed[0], 1).size
        tensors.put(op, View(tuple(place for source in op.inputs for place in tensors.view(source, 1, size).places)))
    else:
        tensors.put_addresses(op, np.concatenate([tensors.addresses(source) for source in op.inputs], axis=1))


@handles("pad")
def _pad(tensors: Tensors, op: Op) -> None:
    (source,), before = op.inputs, op.attrs["padding"]
    after = np.subtract(op.shape[2:], source.shape[2:]) - before
    fill = Constant(inputs=[], shape=(1, 1, 1), values=np.full((1, 1), op.attrs["value"], np.float32))
    widths = [(0, 0), (0, 0), *zip(before, after, strict=True)]
    tensors.put_addresses(op, np.pad(tensors.addresses(source), widths, constant_values=tensors.space.start(fill)))


@handles("move")
def _move(tensors: Tensors, op: Op) -> None:
    sources = (torch.from_numpy(tensors.addresses(source).reshape(source.shape)) for source in op.inputs)
    tensors.put_addresses(op, op.attrs["apply"](*sources).numpy())
