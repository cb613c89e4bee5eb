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
from compress.runtimes.native.operators.elementwise import HighHalf, Quantise, Unary
from compress.runtimes.native.operators.windows import Depthwise, FixedPointDepthwise
from compress.runtimes.native.passes import substitute
from compress.runtimes.native.quantisation import CEILINGS
from compress.runtimes.native.targets import Target

ONE, LARGEST = 1 << 15, (1 << 15) - 1
HEADROOM = 2.0  # over the largest input in calibration
MOST_NOISE = 0.25  # the power that rounding the products may add, as a share of that of rounding the output


def _narrowed(layer: Depthwise, source: Conv, ceiling: float | None, output: Quantise) -> Node | None:
    """`layer` gives levels, plus a half. It reads `source`, through a ReLU if there is a `ceiling`."""
    assert layer.reach is not None and source.quantisation
    limit = np.minimum(HEADROOM * np.maximum(layer.reach, layer.reach.max() / 256).clip(1e-6), ceiling or np.inf)
    highest = np.rint(limit / source.quantisation.rescale).clip(1, 2**30)
    shift = 30 - np.floor(np.log2(highest))
    full_scale = source.quantisation.rescale * 2 ** (31 - shift)
    rises, falls = (side.clip(0).sum(axis=(1, 2)) * limit for side in (layer.weight, -layer.weight))
    bias, taps = layer.bias - 0.5, layer.weight[0].size
    largest_sum = (np.maximum(rises, falls) if ceiling else rises + falls) + np.abs(bias)
    largest_weight = np.abs(layer.weight).max(axis=(1, 2)) * full_scale
    rescale = np.ceil(ONE * np.maximum(largest_sum, largest_weight) / (LARGEST - 2 * taps)).clip(1)
    unit = rescale / ONE
    if rescale.max() > LARGEST or taps * np.mean(unit**2) > MOST_NOISE:
        return None
    source.keep_integers()
    narrowing = {"highest": highest.astype(np.int32), "shift": shift.astype(np.uint32), "rectifies": bool(ceiling)}
    return FixedPointDepthwise(
        inputs=[HighHalf(inputs=[source], shape=source.shape, layer=source.layer, dtype=np.dtype("int16"), **narrowing)],
        shape=layer.shape,
        layer=layer.layer,
        dtype=output.dtype,
        window=layer.window,
        weight=np.rint(layer.weight * (full_scale / unit)[:, None, None]).astype(np.int16),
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
        if not (isinstance(source, Conv) and source.quantisation and layer.reach is not None):
            continue
        if layer.channels > target.lanes and (narrowed := _narrowed(layer, source, ceiling, output)):
            substitute(narrowed, output, users)
