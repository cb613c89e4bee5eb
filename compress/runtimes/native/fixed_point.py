"""Depthwise layers in 16 bits, where they feed int8 layers on x86.

Its rounding multiply has twice the lanes of a float one, and the maps take half of the memory. With an input limit
for each channel and a `unit` of the sum, in output levels:

    input16 = x · 2¹⁵ / limit        weight16 = w · limit / unit        sum = bias / unit + Σ input16 · weight16 / 2¹⁵

The unit is chosen so that no input can overflow the sum. Each product is rounded to it, so a layer whose outputs are
small differences of large terms stays in float.
"""

import numpy as np

from compress.runtimes.native.node import Node, ordered, users_of
from compress.runtimes.native.operators.convolution import Conv
from compress.runtimes.native.operators.elementwise import Quantise, Unary
from compress.runtimes.native.operators.windows import Depthwise, FixedPointDepthwise
from compress.runtimes.native.passes import fold_affines, substitute
from compress.runtimes.native.quantisation import CEILINGS, scaled_to_levels
from compress.runtimes.native.targets import Target

ONE, LARGEST = 1 << 15, (1 << 15) - 1
HEADROOM = 2.0  # over the largest input in calibration
MOST_NOISE = 0.25  # the power that rounding the products may add, as a share of that of rounding the output


def _narrowed(layer: Depthwise, source: Node, ceiling: float | None, output: Quantise) -> Node | None:
    """`layer` gives levels, plus a half. It reads `source`, through a ReLU if there is a `ceiling`."""
    assert layer.reach is not None
    taps = layer.weight[0].size
    limit = np.minimum(HEADROOM * np.maximum(layer.reach, layer.reach.max() / 256).clip(1e-6), ceiling or np.inf)
    rises, falls = (side.clip(0).sum(axis=(1, 2)) * limit for side in (layer.weight, -layer.weight))
    bias = layer.bias - 0.5
    worst = (np.maximum(rises, falls) if ceiling else rises + falls) + np.abs(bias)
    rescale = np.ceil(ONE * worst / (LARGEST - taps)).clip(1)
    unit = rescale / ONE
    if rescale.max() > LARGEST or taps * np.mean(unit**2) > MOST_NOISE:
        return None
    fields = {"dtype": np.dtype("int16"), "lowest": 0 if ceiling else -LARGEST, "highest": LARGEST}
    return FixedPointDepthwise(
        inputs=[scaled_to_levels(source, ONE / limit, np.zeros_like(limit), **fields)],
        shape=layer.shape,
        layer=layer.layer,
        dtype=output.dtype,
        window=layer.window,
        weight=np.rint(layer.weight * (limit / unit)[:, None, None]).astype(np.int16),
        bias=np.rint(bias / unit).astype(np.int16),
        rescale=rescale.astype(np.int16),
    )


def narrow_depthwise(outputs: list[Node], target: Target) -> None:
    """Only after a convolution, which can write the 16 bits itself. A pass to round its input costs what this saves."""
    if target.architecture != "x86":  # Arm's rounding multiply is no faster than its floats
        return
    nodes = ordered(outputs)
    users = users_of(nodes)

    def only_input(node: Node | None) -> Node | None:
        return node.inputs[0] if node and len(node.inputs) == 1 and len(users[node.inputs[0]]) == 1 else None

    for output in nodes:
        if not (isinstance(output, Quantise) and isinstance(layer := only_input(output), Depthwise)):
            continue
        source, ceiling = only_input(layer), None
        if isinstance(source, Unary) and source.function in CEILINGS:
            ceiling, source = CEILINGS[source.function], only_input(source)
        suits = isinstance(source, Conv) and layer.reach is not None and layer.channels > target.lanes
        if source and suits and (narrowed := _narrowed(layer, source, ceiling, output)):
            substitute(narrowed, output, users)
    fold_affines(outputs)
