"""Sizes for loops and buffers, worked out from shapes and from the target's vectors and registers."""

from dataclasses import dataclass
from math import ceil

import numpy as np

from compress.runtimes.native.fusion import Kernel
from compress.runtimes.native.nodes import Node
from compress.runtimes.native.targets import Target

CACHE_LINE = 64
LATENCY = 4  # cycles before an accumulator can take the next multiply-add
PORTS = 2  # multiply-adds that start in a cycle
STRIP_PIXELS = 48


@dataclass(frozen=True)
class Tile:
    """The outputs that a convolution holds in registers."""

    vectors: int
    columns: int
    rows: int


def dtype(node: Node, target: Target) -> np.dtype:
    return np.dtype(target.activations if node.kind == "quantise" else "float32")


def pitch(node: Node, target: Target) -> int:
    """The channels stored for each pixel. A multiple of 512 bytes would put every pixel in the same few cache sets."""
    channels, size = target.padded(node.channels), dtype(node, target).itemsize
    return channels + CACHE_LINE // size if channels * size % 512 == 0 and node.pixels > 1 else channels


def nbytes(node: Node, target: Target) -> int:
    return node.pixels * pitch(node, target) * dtype(node, target).itemsize


def is_flat(kernel: Kernel) -> bool:
    """Whether no node cares where a row ends, so that the map can be treated as one long row."""
    return all(node.pointwise or "kernel" not in node.attrs for node in kernel.nodes) and not any(
        node.kind in ("pad", "upsample") for node in kernel.nodes
    )


def conv_tile(node: Node, size: tuple[int, int], target: Target) -> Tile:
    """The tile that covers a `size` region of the output in the fewest cycles."""
    vectors = target.padded(node.channels) // target.lanes
    # Beside the accumulators and one row of weights: the broadcast input, and the product if it is not fused.
    free = target.registers - 1 - ("rescale" in node.arrays and target.dot == 2)

    def cycles(tile: Tile) -> float:
        pixels = tile.columns * tile.rows
        step = max(pixels * tile.vectors / PORTS, pixels, LATENCY)  # one input is broadcast in a cycle
        # The loop's own cost, and slack for cache misses: fewer loads leave more, and the weights miss most.
        step += 1 + (pixels + 2 * tile.vectors) / 16
        return step * vectors / tile.vectors * ceil(size[1] / tile.columns) * ceil(size[0] / tile.rows)

    tiles = (
        Tile(across, columns, rows)
        for across in range(1, 9)
        for rows in range(1, min(2, size[0]) + 1)
        for columns in range(1, min(16, size[1]) + 1)
        if vectors % across == 0 and across * (columns * rows + (columns * rows > 1)) <= free
    )
    return min(tiles, key=cycles)


def window_columns(node: Node, target: Target) -> int:
    """How many neighbouring outputs a depthwise window computes at once. They share inputs and weights."""
    width, most = node.shape[1], min(14, target.registers - node.attrs["kernel"][1] - 3)
    return min(range(1, min(width, most) + 1), key=lambda n: ceil(width / n) * (max(n, PORTS * LATENCY - 1) + 2))


def strip_rows(kernel: Kernel) -> int:
    """Rows of the output that are finished together: enough pixels to repay reading a panel of weights."""
    height, width = kernel.output.shape[:2]
    if is_flat(kernel) or kernel.stages[-1].kind != "conv":
        return 1
    return next((rows for rows in (1, 2, 4) if height % rows == 0 and rows * width >= STRIP_PIXELS), 2 - height % 2)


def tile_for(node: Node, kernel: Kernel, target: Target) -> Tile:
    if is_flat(kernel):
        return conv_tile(node, (1, node.pixels), target)
    return conv_tile(node, (strip_rows(kernel) if node is kernel.stages[-1].anchor else 1, node.shape[1]), target)
