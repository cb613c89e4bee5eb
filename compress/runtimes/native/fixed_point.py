"""Depthwise layers in 16 bits, between int8 convolutions on x86.

Its rounding multiply has twice the lanes of a float one, and the maps take half of the memory. In the input, which a
convolution can cut from its integer sums, 2¹⁵ stands for `full_scale`. With a `unit` of the sum, in output levels:

    weight16 = w · full_scale / unit        sum = bias / unit + Σ input16 · weight16 / 2¹⁵        level = sum · unit

The unit is chosen so that no input can overflow the sum. Each product is rounded to it, so a layer whose outputs are
small differences of large terms stays in float.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from compress.runtimes.native.node import Node, Role, Users, ordered, users_of
from compress.runtimes.native.operators.convolution import Conv
from compress.runtimes.native.operators.elementwise import Affine, HighHalf, Quantise, ShiftedDown, Unary
from compress.runtimes.native.operators.reductions import GlobalPool
from compress.runtimes.native.operators.windows import Depthwise, FixedPointDepthwise
from compress.runtimes.native.passes import fold_affines, substitute
from compress.runtimes.native.quantisation import CEILINGS, scaled_to_levels
from compress.runtimes.native.targets import Target

ONE, LARGEST = 1 << 15, (1 << 15) - 1
HEADROOM = 2.0  # over the largest input in calibration
MOST_NOISE = 0.25  # the power that rounding the products may add, as a share of that of rounding the output


@dataclass(frozen=True)
class _Narrowed:
    """A tensor in 16 bits. The arrays have a value for each channel."""

    node: Node
    signed: bool
    limit: np.ndarray  # the largest magnitude that it can take
    full_scale: np.ndarray


def _limit(reach: np.ndarray) -> np.ndarray:
    return HEADROOM * np.maximum(reach, reach.max() / 256)


def _rounded(floats: Node, reach: np.ndarray) -> _Narrowed:
    limit, fields = _limit(reach), {"dtype": np.dtype("int16"), "lowest": -LARGEST, "highest": LARGEST}
    return _Narrowed(scaled_to_levels(floats, ONE / limit, np.zeros_like(limit), **fields), True, limit, limit)


def _of_sums(conv: Conv, reach: np.ndarray, ceiling: float | None) -> _Narrowed:
    """Through a ReLU, if there is a `ceiling`."""
    assert conv.quantisation
    limit = np.minimum(_limit(reach), ceiling or np.inf)
    highest = np.rint(limit / conv.quantisation.rescale).clip(1, 2**30)
    unit, top_bit = conv.quantisation.rescale, np.floor(np.log2(highest)).astype(int)
    fields: dict[str, Any] = {"inputs": [conv], "shape": conv.shape, "layer": conv.layer, "dtype": np.dtype("int16")}
    fields["rectifies"], down = ceiling is not None, top_bit - 14
    if conv.pairs_bytes:
        down = down.clip(0)
        node: Node = ShiftedDown(highest=(highest / 2**down).astype(np.int16), shift=down.astype(np.uint32), **fields)
    else:
        node = HighHalf(highest=highest.astype(np.int32), shift=(16 - down).astype(np.uint32), **fields)
    return _Narrowed(node, ceiling is None, highest * unit, ONE * 2.0**down * unit)


def _in_fixed_point(layer: Depthwise, source: _Narrowed, dtype: np.dtype) -> Node | None:
    """`layer` gives levels, plus a half."""
    bias, taps = layer.bias - 0.5, layer.weight[0].size
    rises, falls = (side.clip(0).sum(axis=(1, 2)) * source.limit for side in (layer.weight, -layer.weight))
    largest_sum = (rises + falls if source.signed else np.maximum(rises, falls)) + np.abs(bias)
    largest_weight = np.abs(layer.weight).max(axis=(1, 2)) * source.full_scale
    rescale = np.ceil(ONE * np.maximum(largest_sum, largest_weight) / (LARGEST - 2 * taps)).clip(1)
    unit = rescale / ONE
    if rescale.max() > LARGEST or taps * np.mean(unit**2) > MOST_NOISE:
        return None
    return FixedPointDepthwise(
        inputs=[source.node],
        shape=layer.shape,
        layer=layer.layer,
        dtype=dtype,
        window=layer.window,
        weight=np.rint(layer.weight * (source.full_scale / unit)[:, None, None]).astype(np.int16),
        bias=np.rint(bias / unit).astype(np.int16),
        rescale=rescale.astype(np.int16),
    )


def _serve_in_floats(readers: list[Node], old: Node, source: _Narrowed, users: Users) -> None:
    """Those that read `old` beside the depthwise layer, as a Ghost block's second half does, read the 16 bits too."""

    def scaled(node: Node) -> Affine:
        scale = (source.full_scale / ONE).astype(np.float32)
        return Affine(inputs=[node], shape=node.shape, layer=old.layer, scale=scale, shift=np.zeros_like(scale))

    widened = scaled(source.node)
    for reader in readers:
        if isinstance(reader, GlobalPool):
            substitute(scaled(replace(reader, inputs=[source.node])), reader, users)
        else:
            reader.inputs = [widened if each is old else each for each in reader.inputs]


def _narrow(layer: Depthwise, reach: np.ndarray, output: Quantise, users: Users) -> None:
    """Where the 16 bits come cheaply. A pass of its own to round the input would cost what they save."""
    (floats,) = layer.inputs
    ceiling = CEILINGS.get(floats.function) if isinstance(floats, Unary) else None
    conv, others = floats.inputs[0] if ceiling else floats, [reader for reader in users[floats] if reader is not layer]
    if isinstance(conv, Conv) and conv.quantisation and (conv is floats or users[conv] == [floats]):
        can_widen = all(reader.role is Role.ELEMENTWISE or isinstance(reader, GlobalPool) for reader in others)
        if others and not (can_widen and reach.all()):  # they may read channels whose range is not known
            return
        source = _of_sums(conv, reach, ceiling)
        if fixed_point := _in_fixed_point(layer, source, output.dtype):
            conv.keep_integers()
            substitute(fixed_point, output, users)
            _serve_in_floats(others, floats, source, users)
    elif floats.role is Role.ELEMENTWISE and not others and layer.window.stride == (1, 1):
        fixed_point = _in_fixed_point(layer, _rounded(floats, reach), output.dtype)
        if fixed_point:
            substitute(fixed_point, output, users)


def narrow_depthwise(outputs: list[Node], target: Target) -> None:
    if target.architecture != "x86":  # Arm's rounding multiply is no faster than its floats
        return
    for output in [node for node in ordered(outputs) if isinstance(node, Quantise)]:
        (layer,) = output.inputs
        if isinstance(layer, Depthwise) and layer.reach is not None and layer.channels > target.lanes:
            users = users_of(ordered(outputs))
            if users[layer] == [output]:
                _narrow(layer, layer.reach, output, users)
    fold_affines(outputs)
