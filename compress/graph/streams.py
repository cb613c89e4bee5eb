"""The streams between ShuffleNet's blocks.

A shuffle or a split sends each channel where the width says, so a few of them in a row tie a whole stream into one
bundle. Such a stream can still be narrowed, if the channels that stay take new places.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from compress.graph.channels import Coupling, is_dense
from compress.graph.ops import Op

MOST_BUNDLES = 8  # with more, removing bundles gives enough widths to choose from


@dataclass(frozen=True)
class Stream:
    coupling: Coupling
    shuffles: frozenset[int]  # by number, which is the same at every width

    def holds(self, op: Op) -> np.ndarray:
        """For each of the operator's channels."""
        return np.isin(self.coupling.bundles[op], self.bundles)

    @cached_property
    def bundles(self) -> np.ndarray:
        return np.unique(
            np.concatenate([own for op, own in self.coupling.bundles.items() if op.number in self.shuffles])
        )

    @cached_property
    def layers(self) -> list[Op]:
        """Those that read it or write it."""
        return [op for op in self.coupling.layers if self.holds(op).any() or self.holds(op.inputs[0]).any()]

    @cached_property
    def sides(self) -> list[Op]:
        """The inputs and outputs of its layers that it runs through."""
        sides = dict.fromkeys(side for op in self.layers for side in (op.inputs[0], op))
        return [side for side in sides if self.holds(side).any()]

    @cached_property
    def writers(self) -> list[Op]:
        return [op for op in self.layers if is_dense(op) and self.holds(op).any()]

    @cached_property
    def width(self) -> int:
        """Every layer has a whole multiple of this many of its channels."""
        return math.gcd(*(int(self.holds(side).sum()) for side in self.sides))


def _is_shuffle(op: Op) -> bool:
    return op.kind == "select" and bool(op.attrs["parts"]) and op.shape == op.inputs[0].shape


def _takes_any_order(op: Op) -> bool:
    if op.depthwise:
        return op.channels == op.inputs[0].channels
    return op.attrs["groups"] == 1 if is_dense(op) else op.kind in ("norm", "prelu")


def _can_be_narrowed(stream: Stream) -> bool:
    coupling = stream.coupling
    is_fixed = coupling.frozen[stream.bundles].any() or any(stream.holds(op).any() for op in coupling.with_tensors)
    return not is_fixed and bool(stream.writers) and all(map(_takes_any_order, stream.layers))


def find_streams(coupling: Coupling) -> dict[str, Stream]:
    """Each under the first layer that writes it."""
    streams: list[Stream] = []
    for op in filter(_is_shuffle, coupling.bundles):
        joined = [stream for stream in streams if stream.holds(op).any()]
        streams = [stream for stream in streams if not stream.holds(op).any()]
        streams.append(Stream(coupling, frozenset([op.number]).union(*(stream.shuffles for stream in joined))))
    coarse = (stream for stream in streams if len(stream.bundles) <= MOST_BUNDLES)
    return {stream.writers[0].layer: stream for stream in coarse if _can_be_narrowed(stream)}
