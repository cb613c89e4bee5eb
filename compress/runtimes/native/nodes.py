"""The native runtime's graph. Each node is one channels-last tensor, and the operator that computes it."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

ELEMENTWISE = {"affine", "act", "add", "mul", "quantise"}


@dataclass(eq=False)
class Node:
    """The kinds, with their arrays:

    input       the caller's planar image
    conv        `weight0`, `weight1`...: outputs × kernel rows × kernel columns × the channels read from that input,
                which are `read0`, `read1`...; `bias`; and `rescale` when the weights are integers
    depthwise   `weight`: channels × kernel rows × kernel columns; `bias`
    gather      channels `read0`... of each input go to `write0`...
    affine      `scale` and `shift`
    quantise    `high`, the greatest level of each channel
    pad, maxpool, mean, upsample, act, add, mul
    """

    kind: str
    inputs: list["Node"]
    shape: tuple[int, int, int]  # height, width, channels
    attrs: dict[str, Any] = field(default_factory=dict)
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    layer: str = ""

    @property
    def channels(self) -> int:
        return self.shape[2]

    @property
    def pixels(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def planar(self) -> bool:
        """Whether it is stored channel by channel, as the network's input and output are."""
        return bool(self.attrs.get("planar"))

    @property
    def pointwise(self) -> bool:
        return self.kind == "conv" and self.attrs["kernel"] == self.attrs["stride"] == (1, 1)

    @property
    def macs(self) -> int:
        return self.pixels * sum(math.prod(x.shape) for name, x in self.arrays.items() if name.startswith("weight"))


def ordered(output: Node) -> list[Node]:
    """Every node that `output` needs, each after its inputs."""
    done: dict[Node, None] = {}
    stack = [output]
    while stack:
        waiting = [node for node in stack[-1].inputs if node not in done]
        if waiting:
            stack.append(waiting[0])
        else:
            done[stack.pop()] = None
    return list(done)


def users_of(nodes: list[Node]) -> dict[Node, list[Node]]:
    users: dict[Node, list[Node]] = {node: [] for node in nodes}
    for node in nodes:
        for source in dict.fromkeys(node.inputs):
            users[source].append(node)
    return users
