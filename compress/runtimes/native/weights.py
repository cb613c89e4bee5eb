"""Packing a kernel's constants in the order that its loops read them."""

import numpy as np

from compress.runtimes.native import tiling
from compress.runtimes.native.fusion import Kernel
from compress.runtimes.native.nodes import Node
from compress.runtimes.native.targets import Target


def is_run(channels: np.ndarray) -> bool:
    return bool(np.all(np.diff(channels) == 1))


def _sample_points(node: Node, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """For each position of an upsampled axis: its two neighbours in the source, and the share of the second."""
    old, new = node.inputs[0].shape[axis], node.shape[axis]
    if node.attrs["function"] == "nearest":
        points = np.floor(np.arange(new, dtype=np.float32) * np.float32(old / new))
    elif node.attrs["align_corners"]:
        points = np.linspace(0, old - 1, new)
    else:
        points = ((np.arange(new) + 0.5) * old / new - 0.5).clip(0)
    return np.minimum([points // 1, points // 1 + 1], old - 1).astype(np.int32), (points % 1).astype(np.float32)


def _pack(node: Node, kernel: Kernel, target: Target) -> dict[str, np.ndarray]:
    packed = {}
    if node.kind == "upsample":
        for axis, name in enumerate(("rows", "columns")):
            packed[name], packed[f"{name}_share"] = _sample_points(node, axis)
    for name, array in node.arrays.items():
        if name.startswith(("read", "write")):
            packed |= {} if is_run(array) else {name: array}
            continue
        if name.startswith("range"):
            continue
        array = np.pad(array, [(0, target.padded(node.channels) - node.channels)] + [(0, 0)] * (array.ndim - 1))
        if name == "weight":  # vector, row (the last is zeros), column, lane
            array = np.pad(array, [(0, 0), (0, 1), (0, 0)])
            array = np.moveaxis(array.reshape(-1, target.lanes, *array.shape[1:]), 1, -1)
        elif name.startswith("weight"):  # tile, row, column, run of inputs, output in the tile, input in the run
            tile = tiling.tile_for(node, kernel, target).vectors * target.lanes
            dot = target.dot if "rescale" in node.arrays else 1
            array = np.moveaxis(array.reshape(-1, tile, *array.shape[1:3], array.shape[3] // dot, dot), 1, -2)
        packed[name] = array
    return packed


def pack(kernel: Kernel, target: Target) -> dict[tuple[Node, str], np.ndarray]:
    return {(node, name): array for node in kernel.nodes for name, array in _pack(node, kernel, target).items()}
