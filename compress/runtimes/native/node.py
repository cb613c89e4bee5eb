"""The native runtime's graph. Each node is one channels-last tensor, and the operator that computes it.

An operator is a subclass of `Node` in `operators/`. It packs its constants, defines its values and schedules its loops.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, ClassVar

import halide as hl
import numpy as np

from compress.runtimes.native.targets import CACHE_LINE, Target

if TYPE_CHECKING:
    from compress.runtimes.native.pipeline import Layout, Pipeline

Size = tuple[int, int]  # height, width
Constants = dict[str, np.ndarray]
FLOAT = np.dtype("float32")


class Role(Enum):
    """How an operator reads its inputs, which is all that fusion needs to know of it."""

    INPUT = auto()  # the caller's image
    ELEMENTWISE = auto()  # at the place that it writes, so it needs no loop of its own
    DENSE = auto()  # every channel of a window
    WINDOW = auto()  # one channel of a window
    POOLING = auto()  # one channel of the whole map
    LIGHT = auto()  # near the place that it writes, at little more than the cost of a copy
    WHOLE = auto()  # anywhere, so they must be stored whole. It is a kernel of its own, and lays out all its loops.
    COPY = auto()  # anywhere, and it writes in an order of its own, so nothing can be fused with it


@dataclass(frozen=True)
class Window:
    """Each pair is for rows, then columns. `padding` comes before the map; what comes after follows from the size."""

    kernel: Size = (1, 1)
    stride: Size = (1, 1)
    dilation: Size = (1, 1)
    padding: Size = (0, 0)

    def span(self, outputs: int, axis: int) -> int:
        """The inputs from the first to the last that so many neighbouring outputs read."""
        return (outputs - 1) * self.stride[axis] + (self.kernel[axis] - 1) * self.dilation[axis] + 1

    def tap(self, output: Any, offset: Any, axis: int) -> Any:
        """The input that `output` reads at `offset` in the kernel."""
        return output * self.stride[axis] + offset * self.dilation[axis] - self.padding[axis]


@dataclass(eq=False, kw_only=True, repr=False)
class Node:
    inputs: list["Node"]
    shape: tuple[int, int, int]  # height, width, channels
    layer: str = ""
    dtype: np.dtype = FLOAT
    planar: bool = False  # stored channel by channel and unpadded, as the network's input and outputs are
    window: Window | None = None

    role: ClassVar[Role]

    @property
    def kind(self) -> str:
        return type(self).__name__.lower()

    @property
    def size(self) -> Size:
        return self.shape[:2]

    @property
    def channels(self) -> int:
        return self.shape[2]

    @property
    def pixels(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def macs(self) -> int:
        return 0

    @property
    def weight_bytes(self) -> int:
        """Of a dense layer."""
        return 0

    @property
    def needs_rows(self) -> bool:
        """Whether it cares where a row ends. If no node of a kernel does, its maps are treated as one long row."""
        return self.window is not None

    def width(self, target: Target) -> int:
        """The channels computed for each pixel, with those that only fill a vector."""
        return target.padded(self.channels)

    def pitch(self, target: Target) -> int:
        """The channels stored for each pixel. A multiple of 512 bytes would put all pixels in a few cache sets."""
        channels = self.width(target)
        if self.dtype.itemsize == 2 and channels > target.lanes:  # so that whole vectors of them are aligned
            channels += -channels % (2 * target.lanes)
        aliased = channels * self.dtype.itemsize % 512 == 0 and self.pixels > 1
        return channels + CACHE_LINE // self.dtype.itemsize * aliased

    def nbytes(self, target: Target) -> int:
        return self.pixels * (self.channels if self.planar else self.pitch(target)) * self.dtype.itemsize

    def absorb_affine(self, scale: np.ndarray, shift: np.ndarray) -> bool:
        """Take a scale and a shift for each channel into the weights, if it has any that can."""
        return False

    def settings(self, layout: "Layout") -> object:
        """Whatever its code depends on, beyond its fields above and the shapes of its constants."""
        return None

    def constants(self, layout: "Layout") -> Constants:
        """Its arrays, packed in the order that its loops read them."""
        return {}

    def define(self, pipeline: "Pipeline", *values: Any) -> hl.Expr:
        """Its value at (c, x, y). An element-wise operator gets its inputs' `values` there; others read them."""
        raise NotImplementedError

    def schedule(self, pipeline: "Pipeline", func: hl.Func) -> None:
        """The loops of `func`, which stores this node or element-wise operators on it."""
        pipeline.vectorise_channels(self, func)


@dataclass(eq=False, kw_only=True, repr=False)
class Input(Node):
    role = Role.INPUT


Users = dict[Node, list[Node]]


def ordered(outputs: Iterable[Node]) -> list[Node]:
    """Every node that `outputs` need, each after its inputs."""
    done: dict[Node, None] = {}
    stack = list(outputs)[::-1]
    while stack:
        waiting = [node for node in stack[-1].inputs if node not in done]
        if waiting:
            stack.append(waiting[0])
        else:
            done[stack.pop()] = None
    return list(done)


def users_of(nodes: list[Node]) -> Users:
    users: Users = {node: [] for node in nodes}
    for node in nodes:
        for source in dict.fromkeys(node.inputs):
            users[source].append(node)
    return users
