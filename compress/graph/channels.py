"""Coupled channels: those that can only be removed together.

Every channel of every operator is a vertex, and each constraint an edge: the two sides of an add, the input and
outputs of a depthwise filter, the same position in each group of a grouped convolution, split or shuffle. A connected
component is a *bundle*. Removing any set of bundles leaves a network that computes the same on what remains.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from compress.blocks.layers import ChannelMap
from compress.graph.ops import Op
from compress.graph.trace import Graph

CHANNELWISE = {"act", "add", "mul", "pool", "mean", "upsample", "pad"}


@dataclass(frozen=True)
class Coupling:
    bundles: dict[Op, np.ndarray]  # the bundle of each output channel
    frozen: np.ndarray  # for each bundle, whether something that cannot be edited depends on it
    layers: list[Op]  # the operators whose modules hold something per channel

    def groups(self) -> list[np.ndarray]:
        """The removable bundles, gathered into sets that pass through the same layers equally often."""
        signatures = defaultdict(list)
        for number, op in enumerate(self.layers):
            for side, bundles in enumerate((self.bundles[op.inputs[0]], self.bundles[op])):
                for bundle, count in zip(*(x.tolist() for x in np.unique(bundles, return_counts=True)), strict=True):
                    signatures[bundle].append((number, side, count))
        groups = defaultdict(list)
        for bundle, signature in signatures.items():
            if not self.frozen[bundle]:
                groups[tuple(signature)].append(bundle)
        return [np.array(group) for group in groups.values()]

    def free_order(self, conv: Op) -> list[Op] | None:
        """The operators that carry `conv`'s channels, if no add, concat or output would see them reordered."""
        own = self.bundles[conv]
        carriers = [op for op, bundles in self.bundles.items() if np.isin(bundles, own).any()]
        plain = all(np.array_equal(self.bundles[op], own) and op.kind not in ("add", "select") for op in carriers)
        return carriers if plain and len(set(own.tolist())) == len(own) and not self.frozen[own].any() else None


def couple(graph: Graph, *, through_reshapes: bool = True) -> Coupling:
    """A reshape may have its width written in the code, which tracing cannot see: `through_reshapes` assumes not."""
    starts = np.cumsum([1, *(op.channels for op in graph.ops)])
    ids = {op: np.arange(start, start + op.channels) for op, start in zip(graph.ops, starts, strict=False)}
    edges, layers = [], []

    def tie(a: np.ndarray, b: np.ndarray | int) -> None:
        edges.append(np.stack([side.ravel() for side in np.broadcast_arrays(a, b)]))

    def tie_parts(op: Op, parts: int) -> None:
        tie(ids[op].reshape(parts, -1), ids[op].reshape(parts, -1)[0])

    def freeze(*ops: Op) -> None:
        for op in ops:
            tie(ids[op], 0)

    for op in graph.ops:
        source = op.inputs[0] if op.inputs else op
        scalar = op.kind == "affine" and op.attrs["scale"].numel() == 1
        if op.kind in ("conv", "linear", "norm") and graph.editable(op):
            layers.append(op)
            if op.kind == "norm" or op.depthwise:
                tie(ids[op].reshape(source.channels, -1), ids[source][:, None])
            else:
                tie_parts(source, op.attrs["groups"])
                tie_parts(op, op.attrs["groups"])
        elif op.kind in CHANNELWISE or scalar or (op.kind == "reshape" and through_reshapes):
            for each in op.inputs:
                tie(ids[op], ids[each])
        elif op.kind == "concat":
            tie(ids[op], np.concatenate([ids[each] for each in op.inputs]))
        elif op.kind == "select" and isinstance(op.module, ChannelMap):
            layers.append(op)
            tie(ids[op], ids[source][op.attrs["index"]])
        elif op.kind == "select" and op.attrs["parts"] and through_reshapes:
            tie_parts(source, op.attrs["parts"])
            tie(ids[op], ids[source][op.attrs["index"]])
        else:
            freeze(op, *op.inputs)
    freeze(*graph.outputs)
    pairs = np.concatenate(edges, axis=1)
    count, labels = connected_components(coo_array((np.ones(pairs.shape[1]), pairs), (starts[-1],) * 2), directed=False)
    return Coupling({op: labels[ids[op]] for op in graph.ops}, np.arange(count) == labels[0], layers)
