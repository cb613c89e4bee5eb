"""Coupled channels: those that can only be removed together.

Every channel of every operator is a vertex, and each constraint an edge: the two sides of an add, the input and
outputs of a depthwise filter, the same position in each group of a grouped convolution, split or shuffle. A connected
component is a *bundle*. Removing any set of bundles leaves a network that computes the same on what remains, apart
from the statistics that a normalisation takes across channels.

A trace cannot see whether a width is written into the model's code. It is assumed not to be, except at the operators
that the caller has *pinned*.
"""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import nn

from compress.blocks.layers import ChannelMap
from compress.graph.labels import REARRANGING, UNLABELLED, Labels, broadcasts, by_channel, channel_axis, rearrange
from compress.graph.ops import Op
from compress.graph.selection import selector_for
from compress.graph.sharing import tied_layers
from compress.graph.trace import Graph
from compress.graph.units import pooled_ops

FILTERS = {"conv": nn.Conv2d, "conv_transpose": nn.ConvTranspose2d, "linear": nn.Linear}
CHANNELWISE = {"act", "unary", "add", "mul", "binary", "pool", "adaptive_pool", "upsample", "pad"}
# Functions without an operator of their own that keep channels apart, or take a statistic of all of them.
CHANNELWISE_FUNCTIONS = {
    *("dropout", "dropout2d", "to", "float", "type", "type_as", "where", "addcmul", "lerp", "sign", "gt", "lt"),
    *("hardshrink", "softshrink", "tanhshrink", "threshold", "rrelu", "logsigmoid", "log1p", "expm1", "atan"),
    *("interpolate", "max_pool2d", "avg_pool2d", "lp_pool2d", "batch_norm", "rms_norm", "local_response_norm"),
    *("var", "std", "var_mean", "std_mean", "norm", "linalg_vector_norm", "linalg_norm", "normalize"),
}
TAKING_TENSORS = {"batch_norm", "rms_norm", "addcmul", "lerp"}  # those of them that may take one number per channel


def is_dense(op: Op) -> bool:
    """Whether each of its filters mixes several channels into a new one."""
    return op.kind in FILTERS and not op.depthwise


def _is_eca(op: Op) -> bool:
    """Efficient channel attention slides one filter along the pooled channels, however many there are."""
    return op.kind == "conv1d" and op.attrs["weight"].shape[:2] == (1, 1)


@dataclass(frozen=True)
class Coupling:
    bundles: dict[Op, np.ndarray]  # the bundle of each output channel
    axes: dict[Op, int]  # along which those channels run
    frozen: np.ndarray  # for each bundle, whether something that cannot be edited depends on it
    layers: list[Op]  # the operators whose modules can select their channels
    with_tensors: list[Op]  # those that may apply something per channel in a module's own code, such as a layer scale
    pieces: list[Op]  # the uneven pieces of a split, none of which may become empty
    obstacles: dict[Op, np.ndarray]  # the bundles that each operator freezes
    pooled: set[Op]

    @cached_property
    def groups(self) -> list[np.ndarray]:
        """The removable bundles, gathered into sets that pass through the same layers equally often."""
        sides = [side for op in self.layers for side in (op.inputs[0], op)] + self.pieces
        signatures = defaultdict(list)
        for number, side in enumerate(sides):
            for bundle, count in sorted(Counter(self.bundles[side].tolist()).items()):
                signatures[bundle].append((number, count))
        groups = defaultdict(list)
        for bundle, signature in signatures.items():
            if not self.frozen[bundle]:
                groups[tuple(signature)].append(bundle)
        return [np.array(group) for group in groups.values()]

    def free_order(self, conv: Op) -> list[Op] | None:
        """The operators that carry `conv`'s channels, if it alone writes them and nothing depends on their order."""
        own = self.bundles[conv]
        if len(set(own.tolist())) < len(own) or self.frozen[own].any():
            return None
        is_own = np.zeros_like(self.frozen)
        is_own[own] = True
        carriers = [op for op, bundles in self.bundles.items() if is_own[bundles].any()]
        calls = Counter(op.layer for op in self.layers)
        for op in carriers:
            other_writer = is_dense(op) and op is not conv and op not in self.pooled  # a squeeze-excite gate follows
            ordered = op.kind in ("add", "select", "conv1d", "unknown") or op in self.with_tensors
            shared = any(calls[each.layer] > 1 for each in (op, *op.users))
            if other_writer or ordered or shared or not np.array_equal(self.bundles[op], own):
                return None
        return carriers


class _Constraints:
    """Visits each operator in turn: gives its channels their vertices, and ties them to those of its inputs."""

    def __init__(self, graph: Graph, by_position: bool) -> None:
        self.by_position = by_position
        self.labels: dict[Op, Labels] = {}
        self.vertices = 0
        self.edges = [np.empty((2, 0), dtype=int)]
        self.frozen: dict[Op, list[np.ndarray]] = defaultdict(list)  # by the operator that is the cause
        self.layers: list[Op] = []
        self.with_tensors: list[Op] = []
        self.pieces: list[Op] = []
        self._first_use: dict[object, np.ndarray] = {}
        self._tied_layers = tied_layers(graph)

    def label(self, op: Op, axis: int) -> np.ndarray:
        axis = min(axis, len(op.shape) - 1)
        count = op.shape[axis] if op.shape else 1
        self.labels[op] = Labels(axis, np.arange(self.vertices, self.vertices + count))
        self.vertices += count
        return self.labels[op].values

    def tie(self, a: np.ndarray, b: np.ndarray) -> None:
        self.edges.append(np.stack([side.ravel() for side in np.broadcast_arrays(a, b)]))

    def tie_parts(self, vertices: np.ndarray, parts: int) -> None:
        self.tie(vertices.reshape(parts, -1), vertices.reshape(parts, -1)[0])

    def tie_uses(self, key: object, vertices: np.ndarray) -> None:
        """Whatever is used in several places has to keep the same channels in all."""
        self.tie(vertices, self._first_use.setdefault((key, len(vertices)), vertices))

    def freeze(self, cause: Op, *ops: Op) -> None:
        self.frozen[cause] += [self.labels[op].values for op in ops if op in self.labels]

    def block(self, op: Op) -> None:
        """Nothing is known of the operator, so the channels on both sides of it stay."""
        self.label(op, op.axis)
        self.freeze(op, op, *op.inputs)

    def add_layer(self, op: Op) -> None:
        self.layers.append(op)
        self.tie_uses((op.layer, "inputs"), self.labels[op.inputs[0]].values)
        self.tie_uses((op.layer, "outputs"), self.labels[op].values)

    def add_tensors(self, op: Op) -> None:
        self.with_tensors.append(op)
        if op.module is not None and [*op.module.parameters(recurse=False), *op.module.buffers(recurse=False)]:
            self.tie_uses((op.layer, "tensors"), self.labels[op].values)

    def visit(self, op: Op) -> None:
        source = self.labels.get(op.inputs[0]) if op.inputs else None
        if not op.shape or 0 in op.shape or op.kind == "input":
            self.block(op)
        elif op.kind in REARRANGING and not broadcasts(op, source):
            self.rearranging(op)
        elif op.kind in CHANNELWISE or broadcasts(op, source):
            self.channelwise(op)
        elif op.kind == "unknown" and op.attrs["function"] in CHANNELWISE_FUNCTIONS:
            self.channelwise(op)
            if op.attrs["function"] in TAKING_TENSORS:
                self.add_tensors(op)
        elif source is None or op.layer in self._tied_layers:
            self.block(op)
        elif op.kind in FILTERS:
            self.filters(op, source)
        elif op.kind in ("norm", "group_norm", "layer_norm", "prelu"):
            self.per_channel_layer(op, source)
        elif op.kind in ("mean", "reduce"):
            self.reduction(op, source)
        elif op.kind == "affine":
            self.channelwise(op)
            if op.attrs["scale"].numel() > 1 and op.attrs["axis"] == source.axis:
                self.add_tensors(op)
        elif _is_eca(op) or (op.kind == "softmax" and op.attrs["axis"] != source.axis):
            self.channelwise(op)
        else:
            self.block(op)

    def channelwise(self, op: Op) -> None:
        """Each channel comes from the same channel of each input that is not broadcast across them."""
        added = {source: len(op.shape) - len(source.shape) for source in op.inputs}  # broadcasting puts axes first
        maps = [source for source in op.inputs if source in self.labels]
        widest = max(maps, key=lambda source: len(self.labels[source].values))
        if min(added.values()) < 0:
            return self.block(op)
        axis = max(0, self.labels[widest].axis + added[widest])
        own = self.label(op, axis)
        for source in op.inputs:
            side = ((1,) * added[source] + source.shape)[axis]
            labels = self.labels.get(source)
            if labels is None:
                if side > 1:
                    self.add_tensors(op)
            elif labels.axis + added[source] != axis:
                if side > 1 or len(labels.values) > 1:
                    self.freeze(op, op, source)
            elif side == len(own):
                self.tie(own, labels.values)
            elif 1 not in (side, len(own)):
                self.freeze(op, op, source)

    def reduction(self, op: Op, source: Labels) -> None:
        axes = op.attrs.get("axes", (2, 3))
        dropped = () if len(op.shape) == len(op.inputs[0].shape) else axes
        own = self.label(op, source.axis - sum(axis < source.axis for axis in dropped))
        if source.axis in axes:  # a statistic of all channels takes any number of them
            self.freeze(op, op)
        else:
            self.tie(own, source.values)

    def filters(self, op: Op, source: Labels) -> None:
        module: Any = op.module
        standard = issubclass(type(module), FILTERS[op.kind]) and op.attrs["weight"].shape == module.weight.shape
        if not standard and not op.depthwise:
            return self.block(op)
        axis = len(op.shape) - 1 if op.kind == "linear" else 1
        own, groups = self.label(op, axis), op.attrs["groups"]
        if source.axis != axis:  # it mixes along another axis than that of its input's channels
            self.freeze(op, op.inputs[0], *([op] if groups > 1 else []))
        elif op.depthwise:
            self.tie(own.reshape(groups, -1), source.values[:, None])
        else:
            self.tie_parts(source.values, groups)
            self.tie_parts(own, groups)
        if standard:
            self.add_layer(op)
        else:  # such as a blur, whose filter is a buffer
            self.add_tensors(op)

    def per_channel_layer(self, op: Op, source: Labels) -> None:
        axis = len(op.shape) - op.attrs["axes"] if op.kind == "layer_norm" else 1
        one_slope = op.kind == "prelu" and op.attrs["weight"].numel() == 1
        if one_slope or (op.kind == "layer_norm" and source.axis < axis):
            return self.channelwise(op)
        if source.axis != axis:
            return self.block(op)
        own = self.label(op, axis)
        self.tie(own, source.values)
        if op.kind == "group_norm" and op.attrs["groups"] < len(own):
            self.tie_parts(own, op.attrs["groups"])
        if selector_for(op.module) and not isinstance(op.module, tuple(FILTERS.values())):
            self.add_layer(op)
        else:
            self.add_tensors(op)

    def rearranging(self, op: Op) -> None:
        elements = rearrange(op, [self.labels.get(source) for source in op.inputs])
        axis = channel_axis(op, elements)
        own, rows = self.label(op, axis), by_channel(op, elements, axis)
        labelled = rows != UNLABELLED
        channels = np.broadcast_to(own[:, None], rows.shape)
        self.tie(*np.unique(np.stack([channels[labelled], rows[labelled]]), axis=1))
        self.frozen[op].append(own[~labelled.any(axis=1)])  # channels of padding
        if isinstance(op.module, ChannelMap):
            self.add_layer(op)
        elif self.by_position and op.attrs.get("parts"):
            self.tie_parts(self.labels[op.inputs[0]].values, op.attrs["parts"])
        elif self.by_position and len(op.inputs) == 1:
            self.piece(op, self.labels[op.inputs[0]].values, np.unique(rows[labelled]))

    def piece(self, op: Op, whole: np.ndarray, taken: np.ndarray) -> None:
        """One of several equal pieces stays so, since the code may well work out its bounds from the width."""
        if len(taken) == len(whole):
            return
        parts, remainder = divmod(len(whole), len(taken))
        if not remainder and (whole.reshape(parts, -1) == taken).all(axis=1).any():
            self.tie_parts(whole, parts)
        elif not remainder and (taken == whole.reshape(-1, parts).T).all(axis=1).any():  # as x[:, ::2] takes
            self.tie(whole.reshape(-1, parts), taken[:, None])
        else:
            self.pieces.append(op)


def couple(graph: Graph, pinned: Collection[Op] = (), by_position: bool = True) -> Coupling:
    """The channels that go into and come out of the `pinned` operators all stay. Unless `by_position`, a split or a
    shuffle only passes its channels on."""
    found = _Constraints(graph, by_position)
    for op in graph.ops:
        if op.kind != "constant":
            found.visit(op)
    for op in pinned:
        found.freeze(op, op, *op.inputs)
    pairs = np.concatenate(found.edges, axis=1)
    edges = coo_array((np.ones(pairs.shape[1]), pairs), shape=(found.vertices, found.vertices))
    count, bundle_of = connected_components(edges, directed=False)
    bundles = {op: bundle_of[labels.values] for op, labels in found.labels.items()}
    obstacles = {op: bundle_of[np.concatenate(vertices)] for op, vertices in found.frozen.items()}
    frozen = np.zeros(count, dtype=bool)
    for fixed in (*obstacles.values(), *(bundles[op] for op in graph.outputs if op in bundles)):
        frozen[fixed] = True
    axes = {op: labels.axis for op, labels in found.labels.items()}
    return Coupling(bundles, axes, frozen, found.layers, found.with_tensors, found.pieces, obstacles, pooled_ops(graph))
