"""Views: where each channel of a model's tensor really lives.

Concat, split, shuffle and index maps only make new views. They cost nothing, because a convolution reads its
channels wherever they are, and a per-channel operator runs on each underlying node with its weights reordered.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from compress.runtimes.native.node import Node, Size
from compress.runtimes.native.operators.copies import Gather
from compress.runtimes.native.operators.resampling import Spread, Upsample

MIN_COVER = 0.8  # working on whole nodes wastes the channels that a view leaves out; below this share, copy first


def _resizing(node: Node) -> object:
    return (node.function, node.align_corners, node.inputs[0].size) if isinstance(node, Upsample) else None


@dataclass(frozen=True)
class View:
    places: tuple[tuple[Node, int], ...]  # for each channel, a node and a channel of it

    @classmethod
    def of(cls, node: Node) -> "View":
        return cls(tuple((node, channel) for channel in range(node.channels)))

    @cached_property
    def parts(self) -> dict[Node, tuple[np.ndarray, np.ndarray]]:
        """For each node, the channels used of it in rising order, and which of the view's channels those are."""
        pairs: dict[Node, list[tuple[int, int]]] = {}
        for position, (node, channel) in enumerate(self.places):
            pairs.setdefault(node, []).append((channel, position))
        tables = {node: np.array(sorted(own), np.int32) for node, own in pairs.items()}
        return {node: (table[:, 0], table[:, 1]) for node, table in tables.items()}

    @property
    def size(self) -> Size:
        return self.places[0][0].shape[:2]

    @property
    def layout(self) -> tuple[object, ...]:
        """Equal for two views whose nodes line up channel for channel."""
        return tuple((node.channels, read.tobytes(), own.tobytes()) for node, (read, own) in self.parts.items())

    def select(self, index: list[int] | range) -> "View":
        return View(tuple(self.places[position] for position in index))

    def moved(self, nodes: Mapping[Node, Node]) -> "View":
        """The same arrangement of channels, over other nodes."""
        return View(tuple((nodes[node], channel) for node, channel in self.places))

    def scatter(self, node: Node, values: np.ndarray) -> np.ndarray:
        """Values given for the view's channels, in the order of `node`'s. Its other channels get zero."""
        read, own = self.parts[node]
        spread = np.zeros((node.channels, *values.shape[1:]), values.dtype)
        spread[read] = values[own if len(values) > 1 else 0]
        return spread

    def each(
        self, operator: type[Node], size: Size, layer: str, fields: dict[str, Any], **arrays: np.ndarray
    ) -> "View":
        """A per-channel operator on each node underneath. `arrays` have a value for each channel, or one for all."""
        nodes = {}
        for node in self.parts:
            own: dict[str, Any] = {name: self.scatter(node, values) for name, values in arrays.items()}
            nodes[node] = operator(inputs=[node], shape=(*size, node.channels), layer=layer, **fields, **own)
        return self.moved(nodes)

    def gather(self, layer: str, channels: int | None = None, write: np.ndarray | None = None) -> Node:
        """A copy, in which the view's channels are at `write`: by default, in order."""
        moves = [(read, own if write is None else write[own]) for read, own in self.parts.values()]
        return Gather(
            inputs=list(self.parts), shape=(*self.size, channels or len(self.places)), layer=layer, moves=moves
        )

    def compact(self, layer: str) -> "View":
        """A view that per-channel operators can work on node by node."""
        once = len(set(self.places)) == len(self.places)
        covered = len(self.places) >= MIN_COVER * sum(node.channels for node in self.parts)
        if once and covered and not any(node.planar for node in self.parts):
            return self
        write = np.concatenate([own for _, own in self.parts.values()]).argsort().astype(np.int32)  # runs stay runs
        return View.of(self.gather(layer, write=write)).select(write.tolist())

    def arranged_as(self, other: "View", layer: str) -> "View":
        """The same channels, in nodes that line up with those of `other`."""
        if self.layout == other.layout and not any(node.planar for node in self.parts):
            return self
        first, channel = self.places[0]
        if len(set(self.places)) == 1 and not first.planar:
            spread = partial(Spread, inputs=[first], layer=layer, channel=channel)
            return other.moved({node: spread(shape=(*self.size, node.channels)) for node in other.parts})
        if len(set(map(_resizing, self.parts))) == 1 and _resizing(first):  # copy while it is small
            small = self.moved({node: node.inputs[0] for node in self.parts}).arranged_as(other, layer)
            return small.moved(
                {node: replace(first, inputs=[node], shape=(*self.size, node.channels)) for node in small.parts}
            )
        copies = {
            node: self.select(own.tolist()).gather(layer, node.channels, read)
            for node, (read, own) in other.parts.items()
        }
        return other.moved(copies)
