"""Lowering convolutions, linear layers, pooling and resizing."""

from collections.abc import Iterator

import numpy as np

from compress.graph.ops import Op
from compress.runtimes.native.lowering.moves import is_absorbed
from compress.runtimes.native.lowering.tensors import Tensors, as_array, handles
from compress.runtimes.native.lowering.views import View
from compress.runtimes.native.node import Size, Window
from compress.runtimes.native.operators.convolution import Conv
from compress.runtimes.native.operators.elementwise import Affine, Binary, Constant
from compress.runtimes.native.operators.parts import Part, Statistics, bundled_inputs
from compress.runtimes.native.operators.resampling import Upsample
from compress.runtimes.native.operators.windows import Depthwise, MaxPool

WIDEST_VECTOR = 16
FEW_INPUTS = 8  # over all groups and taps. Multiplying zeros then costs less than joining the groups' outputs


def _size(op: Op) -> Size:
    return op.shape[2], op.shape[3]


def _window(op: Op, kernel: Size) -> tuple[Op, Window]:
    """The tensor that a sliding window reads, and its geometry."""
    source, (top, left) = op.inputs[0], op.attrs["padding"]
    if source.kind == "pad" and is_absorbed(source):
        source, top, left = source.inputs[0], top + source.attrs["padding"][0], left + source.attrs["padding"][1]
    return source, Window(kernel, op.attrs["stride"], op.attrs.get("dilation", (1, 1)), (top, left))


def _bundled_groups(weight: np.ndarray, groups: int) -> Iterator[tuple[slice, range, np.ndarray]]:
    """The outputs, inputs and filters of each node. Groups narrower than a vector share one, with zeros between."""
    outputs, inputs = len(weight) // groups, weight.shape[1]
    together = groups if groups * weight[0].size <= FEW_INPUTS else max(1, WIDEST_VECTOR // outputs)
    for first in range(0, groups, together):
        count = min(together, groups - first)
        rows, columns = (
            slice(first * outputs, (first + count) * outputs),
            range(first * inputs, (first + count) * inputs),
        )
        diagonal = np.kron(np.eye(count, dtype=np.float32), np.ones((outputs, inputs), np.float32))
        yield rows, columns, np.tile(weight[rows], (1, count, 1, 1)) * diagonal[..., None, None]


def _has_narrow_groups(op: Op, lanes: int) -> bool:
    """Such that whole vectors of outputs read just as many inputs. A node for each group would be mostly overhead."""
    group = op.attrs["weight"].shape[1]
    return WIDEST_VECTOR % group == 0 and max(group, lanes) < op.channels == group * op.attrs["groups"]


def _narrow_groups(op: Op, source: View, window: Window, seen: Statistics | None, lanes: int) -> View:
    weight, node = as_array(op.attrs["weight"]), source.places[0][0]
    if node.planar or source != View.of(node):
        node = source.gather(op.layer)
    channels, group = weight.shape[:2]
    bundle = max(group, lanes)
    inputs, own_group = bundled_inputs(channels, bundle), np.arange(channels)[:, None] // group
    filters = np.zeros((channels, bundle, *weight.shape[2:]), np.float32)
    filters[inputs // group == own_group] = weight.reshape(-1, *weight.shape[2:])
    part = Part(np.arange(channels), filters.transpose(0, 2, 3, 1), seen, bundle=bundle)
    shape, bias = (*_size(op), channels), as_array(op.attrs["bias"], channels)
    return View.of(Conv(inputs=[node], shape=shape, layer=op.layer, window=window, parts=[part], bias=bias))


def _dense(op: Op, source: View, size: Size, window: Window, weight: np.ndarray, seen: Statistics | None) -> View:
    bias, views = as_array(op.attrs["bias"], len(weight)), []
    for rows, columns, filters in _bundled_groups(weight, op.attrs["groups"]):
        sources = source.select(columns).parts
        parts = [
            Part(read, filters[:, own].transpose(0, 2, 3, 1), seen and seen.of(columns.start + own))
            for read, own in sources.values()
        ]
        shape = (*size, len(filters))
        conv = Conv(inputs=list(sources), shape=shape, layer=op.layer, window=window, parts=parts, bias=bias[rows])
        views.append(View.of(conv))
    return View(tuple(place for view in views for place in view.places))


@handles("conv")
def _conv(tensors: Tensors, op: Op) -> None:
    weight = as_array(op.attrs["weight"])
    source, window = _window(op, weight.shape[2:])
    view = tensors.maps(source, op, compact=op.depthwise)
    seen = tensors.statistics.get(op)
    if not op.depthwise:
        if _has_narrow_groups(op, tensors.lanes):
            return tensors.put(op, _narrow_groups(op, view, window, seen, tensors.lanes))
        return tensors.put(op, _dense(op, view, _size(op), window, weight, seen))
    repeats, bias = op.channels // source.shape[1], as_array(op.attrs["bias"], op.channels)
    view = view.select([channel // repeats for channel in range(op.channels)]).compact(op.layer)
    if window == Window() and view.size == _size(op):
        tensors.put(op, view.each(Affine, view.size, op.layer, {}, scale=weight.flatten(), shift=bias))
    else:
        arrays = {"weight": weight[:, 0], "bias": bias}
        if seen:
            arrays["reach"] = np.maximum(-seen.low, seen.high).clip(1e-6).repeat(repeats)
        tensors.put(op, view.each(Depthwise, _size(op), op.layer, {"window": window}, **arrays))


@handles("linear")
def _linear(tensors: Tensors, op: Op) -> None:
    (source,), weight, seen = op.inputs, as_array(op.attrs["weight"]), tensors.statistics.get(op)
    if source.kind == "flatten" and is_absorbed(source):
        view = tensors.maps(source.inputs[0], op, compact=False)
        size, window, channels = (1, 1), Window(kernel=view.size), len(view.places)
        if seen:
            low, high, mean = (values.reshape(channels, -1) for values in (seen.low, seen.high, seen.mean))
            seen = Statistics(low.min(axis=1), high.max(axis=1), mean.mean(axis=1))
    else:
        view = tensors.view(source, op.axis)
        size, window = view.size, Window()
    tensors.put(op, _dense(op, view, size, window, weight.reshape(len(weight), -1, *window.kernel), seen), op.axis)


def _averaged(op: Op, axis: int) -> np.ndarray:
    """What PyTorch divides each window by: its part inside the map, or inside the padding if that counts."""
    kernel, stride, padding = (op.attrs[name][axis] for name in ("kernel", "stride", "padding"))
    starts, counted = np.arange(op.shape[2 + axis]) * stride - padding, padding * op.attrs["count_padding"]
    return np.minimum(starts + kernel, op.inputs[0].shape[2 + axis] + counted) - np.maximum(starts, -counted)


@handles("pool")
def _pool(tensors: Tensors, op: Op) -> None:
    source, window = _window(op, op.attrs["kernel"])
    view = tensors.maps(source, op)
    if op.attrs["function"] == "max":
        return tensors.put(op, view.each(MaxPool, _size(op), op.layer, {"window": window}))
    counts = np.outer(_averaged(op, 0), _averaged(op, 1))
    weight, bias = np.full((1, *window.kernel), 1 / counts.max(), np.float32), np.zeros(1, np.float32)
    view = view.each(Depthwise, _size(op), op.layer, {"window": window}, weight=weight, bias=bias)
    if counts.min() < counts.max():
        factors, corrected = (counts.max() / counts.reshape(-1, 1)).astype(np.float32), {}
        for node in view.parts:
            inputs = [node, Constant(inputs=[], shape=node.shape, values=factors)]
            corrected[node] = Binary(inputs=inputs, shape=node.shape, layer=op.layer, function="mul")
        view = view.moved(corrected)
    tensors.put(op, view)


@handles("upsample")
def _upsample(tensors: Tensors, op: Op) -> None:
    tensors.put(op, tensors.maps(op.inputs[0], op).each(Upsample, _size(op), op.layer, op.attrs))
