"""The choice of the convolutions that skip their inputs' zeros.

About half of what follows BatchNorm and a ReLU is zero, so the choice needs no data.
"""

import numpy as np

from compress.runtimes.native.node import FLOAT, Node
from compress.runtimes.native.operators.convolution import Conv
from compress.runtimes.native.operators.copies import Gather
from compress.runtimes.native.operators.elementwise import Unary
from compress.runtimes.native.operators.sparse import SparseConv, panel_vectors
from compress.runtimes.native.passes import replace_each, same_layer
from compress.runtimes.native.targets import Target

FEWEST_VECTORS = 7  # in a tile. With fewer, each sum waits for its own last multiply-add.
FEWEST_INPUTS = 96  # channels
FEWEST_PIXELS = 9  # with fewer, reading the weights sets the pace


def _is_rectified(node: Node) -> bool:
    if isinstance(node, Gather):
        return all(map(_is_rectified, node.inputs))
    return isinstance(node, Unary) and node.function in ("relu", "relu6")


def _is_suitable(conv: Conv) -> bool:
    is_pointwise = not (conv.needs_rows or conv.bundle or conv.quantisation)
    in_runs = all((np.diff(part.channels) == 1).all() for part in conv.parts)
    in_floats = all(node.dtype == FLOAT and not node.planar for node in (conv, *conv.inputs))
    return is_pointwise and in_runs and in_floats and all(map(_is_rectified, conv.inputs))


def _is_faster(conv: Conv, target: Target) -> bool:
    is_large = conv.pixels >= FEWEST_PIXELS and sum(len(part.channels) for part in conv.parts) >= FEWEST_INPUTS
    return is_large and panel_vectors(conv.channels, target) >= FEWEST_VECTORS


def skip_zeros(outputs: list[Node], target: Target) -> None:
    def faster(node: Node) -> Node:
        if isinstance(node, Conv) and _is_suitable(node) and _is_faster(node, target):
            return same_layer(SparseConv, node)
        return node

    if target.skips_zeros:
        replace_each(outputs, faster)
