"""Rewrites of the native graph, each in place."""

from dataclasses import replace

from compress.runtimes.native.node import Node, Users, ordered, users_of
from compress.runtimes.native.operators.convolution import Conv
from compress.runtimes.native.operators.elementwise import Affine
from compress.runtimes.native.operators.resampling import Pad


def substitute(new: Node, old: Node, users: Users) -> None:
    users[new] = users[old]
    for user in users[old]:
        user.inputs = [new if each is old else each for each in user.inputs]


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


def pad_dense_windows(outputs: list[Node]) -> None:
    """A dense convolution reads each value many times, so it gets a padded copy rather than bounds checks."""
    for conv in ordered(outputs):
        if not isinstance(conv, Conv):
            continue
        window, (rows, columns) = conv.window, conv.inputs[0].size
        height, width = (window.span(outputs, axis) for axis, outputs in enumerate(conv.size))
        if window.padding != (0, 0) or height > rows or width > columns:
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
