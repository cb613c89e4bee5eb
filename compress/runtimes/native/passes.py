"""Rewrites of the native graph, each in place."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import numpy as np

from compress.runtimes.native.node import Node, Users, Window, ordered, users_of
from compress.runtimes.native.operators.convolution import Conv
from compress.runtimes.native.operators.elementwise import Affine
from compress.runtimes.native.operators.parts import Part
from compress.runtimes.native.operators.resampling import FILLS_A_RUN, Pad, Stacking

Kind = TypeVar("Kind", bound=Node)


def substitute(new: Node, old: Node, users: Users) -> None:
    users[new] = users[old]
    for user in users[old]:
        user.inputs = [new if each is old else each for each in user.inputs]


def replace_each(outputs: list[Node], replacement: Callable[[Node], Node]) -> None:
    new: dict[Node, Node] = {}
    for node in ordered(outputs):
        node.inputs = [new[source] for source in node.inputs]
        new[node] = replacement(node)
    outputs[:] = [new[node] for node in outputs]


def same_layer(kind: Callable[..., Kind], conv: Conv) -> Kind:
    """`conv`, as computed by another operator."""
    return kind(**{name: getattr(conv, name) for name in ("inputs", "shape", "layer", "window", "parts", "bias")})


def fold_affines(outputs: list[Node]) -> None:
    """A per-channel scale and shift, such as BatchNorm, goes into the weights of the node that feeds only it."""
    nodes = ordered(outputs)
    users = users_of(nodes)
    for node in nodes:
        if not isinstance(node, Affine):
            continue
        (source,) = node.inputs
        if len(users[source]) == 1 and source.absorb_affine(node.scale, node.shift):
            substitute(source, node, users)


def _taps_inside(conv: Conv, axis: int) -> range:
    """From the first to the last tap with which some output reads the map, and not its padding."""
    window, extent, last_output = conv.window, conv.inputs[0].size[axis], conv.size[axis] - 1
    taps = range(window.kernel[axis])
    too_early = sum(window.tap(last_output, tap, axis) < 0 for tap in taps)
    first = min(too_early, window.padding[axis] // window.dilation[axis], taps[-1])  # so that no padding is negative
    return range(first, max(first + 1, sum(window.tap(0, tap, axis) < extent for tap in taps)))


def crop_dense_windows(outputs: list[Node]) -> None:
    """On a map that is smaller than its window, some taps only ever read zeros."""
    for conv in ordered(outputs):
        if isinstance(conv, Conv):
            rows, columns = taps = _taps_inside(conv, 0), _taps_inside(conv, 1)
            window, kept = conv.window, np.s_[:, rows.start : rows.stop, columns.start : columns.stop]
            top, left = (window.padding[axis] - taps[axis].start * window.dilation[axis] for axis in (0, 1))
            conv.window = replace(window, kernel=(len(rows), len(columns)), padding=(top, left))
            conv.parts = [replace(part, weight=part.weight[kept]) for part in conv.parts]


def pad_dense_windows(outputs: list[Node]) -> None:
    """A dense convolution reads each value many times, so it gets a padded copy rather than bounds checks."""
    for conv in ordered(outputs):
        if not isinstance(conv, Conv):
            continue
        window, (rows, columns) = conv.window, conv.inputs[0].size
        height, width = (window.span(outputs, axis) for axis, outputs in enumerate(conv.size))
        # A kernel without windows takes each map as one long row, so an input with rows to spare would not line up.
        is_cropped = not conv.needs_rows and (height, width) != (rows, columns)
        if window.padding != (0, 0) or height > rows or width > columns or is_cropped:
            conv.inputs = [
                Pad(
                    inputs=[source],
                    shape=(height, width, source.channels),
                    layer=conv.layer,
                    planar=source.planar,
                    padding=window.padding,
                )
                for source in conv.inputs
            ]
            conv.window = replace(window, padding=(0, 0))


def stack_grey_rows(outputs: list[Node]) -> None:
    """In int8, one colour would fill a quarter of each dot product. The rows of the padded window fill the rest."""
    for conv in ordered(outputs):
        if not isinstance(conv, Conv) or len(conv.inputs) > 1 or conv.window.kernel[0] not in FILLS_A_RUN:
            continue
        (source,), (part,), window = conv.inputs, conv.parts, conv.window
        if not source.planar or len(part.channels) > 1 or not part.statistics:
            continue
        image, padding = (source.inputs[0], source.padding) if isinstance(source, Pad) else (source, (0, 0))
        rows = np.arange(window.kernel[0])
        stacking = Stacking(int(part.channels[0]), window.stride[0], window.dilation[0])
        shape = conv.size[0], source.size[1], len(rows)
        conv.inputs = [
            Pad(inputs=[image], shape=shape, layer=conv.layer, planar=True, padding=padding, stacking=stacking)
        ]
        conv.parts = [Part(rows, part.weight.swapaxes(1, 3), part.statistics.of(np.zeros_like(rows)))]
        conv.window = Window((1, window.kernel[1]), (1, window.stride[1]), (1, window.dilation[1]))
