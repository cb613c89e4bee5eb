"""int8: dense convolutions take 8-bit activations and weights, and sum them in 32 bits.

An activation x is stored as a level from 0 to 255, with a step and a zero point for each channel:

    x ≈ step · (level − zero)

The steps fold into the weights, which are then rounded with one scale for each output channel, so that

    Σ w·x ≈ rescale · Σ integer·level − rescale · Σ integer·zero,    where integer = round(w · step / rescale).

The second sum is a constant, and joins the bias.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor, nn

from compress.card import card_of
from compress.graph.ops import Op, convolutions_of
from compress.graph.trace import trace
from compress.runtimes.native.lowering.decompositions import Decompositions
from compress.runtimes.native.node import Node, Users, ordered, users_of
from compress.runtimes.native.operators import byte_pairs
from compress.runtimes.native.operators.convolution import Conv, Quantisation
from compress.runtimes.native.operators.copies import Remap
from compress.runtimes.native.operators.elementwise import Affine, Binary, Quantise, Unary
from compress.runtimes.native.operators.integer_winograd import IntegerWinograd
from compress.runtimes.native.operators.parts import LEVELS, Part, Statistics
from compress.runtimes.native.operators.resampling import FILLS_A_RUN, IMAGE_RUN, ImageBytes, Pad, Upsample
from compress.runtimes.native.operators.windows import MaxPool
from compress.runtimes.native.passes import fold_affines, stack_grey_rows, substitute
from compress.runtimes.native.targets import Target

LARGEST_WEIGHT, LARGEST_BIAS = 127, 2**28
CEILINGS = {"relu": np.inf, "relu6": 6.0}  # of the activations whose work the limits of a grid can do
Dense = Conv | IntegerWinograd


def _floats(values: ArrayLike) -> np.ndarray:
    return np.asarray(values, np.float32)


def calibrate(model: nn.Module, images: Tensor) -> dict[int, Statistics]:
    """What each layer reads, by the number of its operator. One image at a time, to spare memory."""
    seen: dict[int, Statistics] = {}

    def observe(op: Op, x: Tensor) -> None:
        values = x.reshape(-1, x.shape[-1]).T if op.kind == "linear" else x.transpose(0, 1).flatten(1)
        low, high, mean = (each.numpy() for each in (values.amin(1), values.amax(1), values.mean(1) / len(images)))
        if old := seen.get(op.number):
            low, high, mean = np.minimum(old.low, low), np.maximum(old.high, high), old.mean + mean
        seen[op.number] = Statistics(low, high, mean)

    for image in images.split(1):
        graph = trace(model, image, observe=observe, rewrite=Decompositions())
    card = card_of(model)
    if card.source and card.preprocess and card.preprocess.channels == images.shape[1]:
        mean, deviation = _floats(card.preprocess.mean), _floats(card.preprocess.std)
        black, white = -mean / deviation, (1 - mean) / deviation  # which a new image may have, if none of these does
        for op, colours in convolutions_of(graph.ops[0]):
            old = seen[op.number]
            low, high = np.minimum(old.low, black[colours]), np.maximum(old.high, white[colours])
            seen[op.number] = Statistics(low, high, old.mean)
    return seen


@dataclass(frozen=True)
class Grid:
    step: np.ndarray
    zero: np.ndarray

    @classmethod
    def covering(cls, low: np.ndarray, high: np.ndarray) -> "Grid":
        """A channel's step is the geometric mean of its own and the widest channel's, as in SmoothQuant.

        Its own would clip unseen values and, once folded into the weights, spread their range. The widest would waste
        levels. The ranges must include 0, so that padding is exact.
        """
        widest = max(float((high - low).max()), 1e-6)
        own = np.maximum(high - low, widest / 256)
        return cls(np.sqrt(own * widest) / LEVELS, np.rint(-LEVELS * low / own))

    @classmethod
    def of_image(cls, low: np.ndarray, high: np.ndarray) -> "Grid":
        """The levels of the bytes that it was made from, which loses nothing. Its zero lies between two of them."""
        step = (high - low).clip(1e-6) / LEVELS
        return cls(step, -low / step)


def _passes_levels_on(node: Node) -> bool:
    """Whether it only picks values from the same channel, so that rounding before it is as good as after it."""
    picks = isinstance(node, Pad | MaxPool) or (isinstance(node, Upsample) and node.function == "nearest")
    return picks and not node.planar


def _needs_only_levels(node: Node, convs: list[Dense], users: Users) -> bool:
    return all(
        user in convs or (_passes_levels_on(user) and _needs_only_levels(user, convs, users)) for user in users[node]
    )


def _origin(source: Node, convs: list[Dense], users: Users) -> Node:
    """The earliest tensor that can be rounded in place of `source`."""
    while _passes_levels_on(source) and _needs_only_levels(source.inputs[0], convs, users):
        (source,) = source.inputs
    return source


def _grids(convs: list[Dense], origins: dict[Node, Node]) -> dict[Node, Grid]:
    """An origin has one grid, however many convolutions read parts of it."""
    ranges: dict[Node, np.ndarray] = {}
    for conv in convs:
        for source, part in zip(conv.inputs, conv.parts, strict=True):
            assert part.statistics
            low, high = ranges.setdefault(origins[source], np.zeros((2, source.channels)))
            np.minimum.at(low, part.channels, part.statistics.low)
            np.maximum.at(high, part.channels, part.statistics.high)
    return {origin: (Grid.of_image if origin.planar else Grid.covering)(*own) for origin, own in ranges.items()}


def scaled_to_levels(source: Node, scale: np.ndarray, shift: np.ndarray, **fields: Any) -> Quantise:
    scaled = Affine(inputs=[source], shape=source.shape, layer=source.layer, scale=_floats(scale), shift=_floats(shift))
    return Quantise(inputs=[scaled], shape=source.shape, layer=source.layer, **fields)


def _levels(source: Node, grid: Grid, users: Users, alone: bool, target: Target) -> Node:
    """`alone` says that nothing needs the floats, so the rounding can move up, towards the layer that makes them."""
    dtype, shift = np.dtype(target.activations), grid.zero + 0.5
    if source.planar:
        scale, shift = _floats(1 / grid.step), _floats(shift)
        pad = source if isinstance(source, Pad) else Pad(inputs=[source], shape=source.shape)
        fields: dict[str, Any] = {"shape": pad.shape, "padding": pad.padding, "stacking": pad.stacking}
        return ImageBytes(inputs=pad.inputs, dtype=dtype, scale=scale, shift=shift, **fields)
    is_only_reader = all(users[each] == [source] for each in source.inputs)
    if alone and isinstance(source, Remap) and is_only_reader and (places := source.places_of_channels()) is not None:
        inside = _levels(source.inputs[0], Grid(grid.step[places], grid.zero[places]), users, alone, target)
        return replace(source, inputs=[inside], dtype=dtype)
    if alone and isinstance(source, Unary) and source.function in CEILINGS:
        (source,) = source.inputs  # the limits of the grid do its work, so the scale can fold into the layer before
    return scaled_to_levels(source, 1 / grid.step, shift, dtype=dtype, offset=target.offset)


def _in_whole_runs(part: Part, grid: Grid, run: int) -> tuple[Part, np.ndarray]:
    """The part with the steps folded in, widened to aligned runs by weights of zero; and its channels' mean levels."""
    assert part.statistics
    steps = grid.step[part.channels]
    if part.bundle:  # which is whole runs
        return replace(part, weight=part.weight * part.beside_weights(steps)), part.statistics.mean / steps
    channels = (np.unique(part.channels // run)[:, None] * run + np.arange(run)).ravel()
    places = np.searchsorted(channels, part.channels)
    weight, mean = np.zeros((*part.weight.shape[:3], len(channels))), np.zeros(len(channels))
    np.add.at(weight.T, places, (part.weight * steps).T)  # a view may hold a channel twice
    mean[places] = part.statistics.mean / steps
    return Part(channels, weight), mean


def _unit_of_sums(weights: list[np.ndarray], bias: np.ndarray, target: Target) -> np.ndarray:
    """For each output channel. It leaves room in 32 bits for the bias, which is all that a dead channel has."""
    if target.pairs_bytes:
        unit = byte_pairs.unit(weights)
    else:
        unit = np.max([np.abs(weight).max(axis=(1, 2, 3)) for weight in weights], axis=0) / LARGEST_WEIGHT
    return np.maximum(unit, np.abs(bias) / LARGEST_BIAS).clip(1e-22)


def _round_weights(conv: Conv, grids: list[Grid], target: Target) -> None:
    widened = [_in_whole_runs(part, grid, target.dot) for part, grid in zip(conv.parts, grids, strict=True)]
    rescale = _unit_of_sums([part.weight for part, _ in widened], conv.bias, target)
    bias, conv.parts = conv.bias.astype(np.float64), []
    for (part, mean), grid in zip(widened, grids, strict=True):
        exact = part.weight / rescale[:, None, None, None]
        if target.pairs_bytes:
            stored, scales, integers = byte_pairs.split(exact)
        else:
            stored, scales = (integers := np.rint(exact)), None
        stored_zero = part.beside_weights(grid.zero.take(part.channels, mode="clip") - target.offset)
        mean_rounding_error = np.vecdot(integers - exact, part.beside_weights(mean))  # which the bias can make up for
        bias -= rescale * (np.vecdot(integers, stored_zero) + mean_rounding_error).sum(axis=(1, 2))
        conv.parts.append(Part(part.channels, stored.astype(target.weights), scales=scales, bundle=part.bundle))
    conv.bias, conv.quantisation = _floats(bias), Quantisation(_floats(rescale), target.dot)


def _fold_steps(conv: IntegerWinograd, grids: list[Grid], target: Target) -> None:
    """It rounds its weights itself, once they are transformed."""
    conv.parts = [_in_whole_runs(part, grid, conv.run)[0] for part, grid in zip(conv.parts, grids, strict=True)]
    conv.zeros = [grid.zero - target.offset for grid in grids]


def _is_worth_rounding(conv: Dense, target: Target) -> bool:
    """An image's few channels fill only one run, which pays with three or four of them and a dot product of four."""
    if any(source.planar for source in conv.inputs):
        fills_the_run = len(conv.parts[0].channels) in FILLS_A_RUN and conv.inputs[0].channels in FILLS_A_RUN
        return len(conv.inputs) == 1 and fills_the_run and target.dot == IMAGE_RUN
    return conv.needs_rows or conv.channels > 1  # one output costs less than rounding its inputs would


def _is_gate(node: Unary, users: Users) -> bool:
    """A sigmoid that only weighs a map. One that is a score must keep the order of its smallest values."""
    weighs = [isinstance(user, Binary) and user.function == "mul" for user in users[node]]
    return node.function == "silu" or (node.function == "sigmoid" and bool(weighs) and all(weighs))


def _pool_sums(conv: Conv, users: Users) -> None:
    """A max pooling of floats takes the integer sums instead, which leaves fewer to scale and to rectify."""
    chain: list[Node] = [conv]
    while len(users[chain[-1]]) == 1 and len(chain) < 3:
        chain += users[chain[-1]]
    match chain:
        case [_, Unary(function="relu" | "relu6") as activation, MaxPool() as pool]:
            pooled, unit = replace(pool, inputs=[conv], dtype=np.dtype("int32")), _floats(conv.keep_integers())
            scaled = Affine(inputs=[pooled], shape=pool.shape, layer=pool.layer, scale=unit, shift=np.zeros_like(unit))
            substitute(replace(activation, inputs=[scaled], shape=pool.shape), pool, users)


def quantise(outputs: list[Node], target: Target) -> list[Dense]:
    """In place: the convolutions that have statistics, and that it makes faster. Returns them."""
    if target.dot == IMAGE_RUN:
        stack_grey_rows(outputs)
    nodes = ordered(outputs)
    convs = [node for node in nodes if isinstance(node, Dense) and node.parts[0].statistics]
    convs = [conv for conv in convs if _is_worth_rounding(conv, target)]
    users = users_of(nodes)
    origins = {source: _origin(source, convs, users) for conv in convs for source in conv.inputs}
    grids = _grids(convs, origins)
    levels = {
        origin: _levels(origin, grid, users, _needs_only_levels(origin, convs, users), target)
        for origin, grid in grids.items()
    }

    def in_levels(node: Node, grid: Grid) -> Node:
        if node not in levels:
            inside = in_levels(node.inputs[0], grid)
            levels[node] = moved = replace(node, inputs=[inside], dtype=inside.dtype)
            if isinstance(moved, Pad):
                moved.zero = (grid.zero - target.offset).astype(moved.dtype)
        return levels[node]

    for conv in convs:
        own = [grids[origins[source]] for source in conv.inputs]
        if isinstance(conv, Conv):
            _round_weights(conv, own, target)
        else:
            _fold_steps(conv, own, target)
        conv.inputs = list(map(in_levels, conv.inputs, own))
        for user in users[conv]:
            if isinstance(user, Unary) and _is_gate(user, users):  # the layer's own error is far larger
                user.function = f"rough_{user.function}"
    fold_affines(outputs)
    users = users_of(ordered(outputs))
    for conv in convs:
        if isinstance(conv, Conv):
            _pool_sums(conv, users)
    return convs
