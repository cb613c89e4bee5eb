"""A kernel as Halide functions of (channel, column, row), and the helpers that operators build them with."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from math import ceil, gcd
from typing import Any

import halide as hl
import numpy as np

from compress.runtimes.native.fusion import Kernel, Stage
from compress.runtimes.native.node import FLOAT, Node, Role, Size
from compress.runtimes.native.prefetch import Prefetch
from compress.runtimes.native.targets import CACHE_LINE, Target

c, x, y = map(hl.Var, ("c", "x", "y"))
ci, xi, yi, lane, panel, strip = map(hl.Var, ("ci", "xi", "yi", "lane", "panel", "strip"))
SHIFT = hl.TailStrategy.ShiftInwards  # the last tile overlaps the one before, so that none is partial
GUARD = hl.TailStrategy.GuardWithIf
ROUND_UP = hl.TailStrategy.RoundUp
STRIP_PIXELS = 48  # enough to repay reading a panel of weights
STRIP_BYTES = 192 << 10  # of inputs, which stay in the second-level cache while every panel of weights passes over them
HEAVY_BYTES = 32 << 10  # fewer weights than this stay in a near cache
PARALLEL_MACS = 200_000  # in floats. Less work than this costs more to share out than to do
Extents = tuple[int, ...]  # the innermost first, as Halide has them


def halide_type(dtype: np.dtype) -> hl.Type:
    return {"f": hl.Float, "i": hl.Int, "u": hl.UInt}[dtype.kind](8 * dtype.itemsize)


def unroll_vectors(loop: Any, lanes: int, var: hl.Var = c) -> Any:
    """The loop over `var` as whole vectors, written out in straight-line code."""
    return loop.split(var, var, lane, lanes, ROUND_UP).vectorize(lane).unroll(var)


@dataclass(frozen=True)
class Layout:
    """How a kernel's tensors are laid out and walked on a target. It is known before any Halide function is made."""

    kernel: Kernel
    target: Target
    most_threads: int = 1

    @property
    def threads(self) -> int:
        """A byte of weights takes about as long to come from memory as a multiply-add takes."""
        work = sum(node.macs + node.weight_bytes + node.pixels * node.channels for node in self.kernel.nodes)
        in_integers = any(node.dtype != FLOAT for node in (*self.kernel.inputs, *self.kernel.nodes))
        return self.most_threads if work > PARALLEL_MACS * (self.target.dot if in_integers else 1) else 1

    @cached_property
    def flat(self) -> bool:
        return not any(node.needs_rows for node in self.kernel.nodes)

    def size(self, node: Node) -> Size:
        return (1, node.pixels) if self.flat else node.size

    @cached_property
    def reads_weights_once(self) -> bool:
        """Whether they so outweigh the inputs that the map is best taken as one strip."""
        *inner, last = self.kernel.stages
        read = sum(source.root.nbytes(self.target) for source in last.sources if last.window_on(source))
        return not any(stage.lead.macs for stage in inner) and last.lead.weight_bytes > max(2 * read, HEAVY_BYTES)

    @property
    def panel_threads(self) -> int:
        """The threads that share out the output's channels rather than its pixels, so that each reads fewer weights."""
        enough = self.kernel.output.channels >= 2 * self.target.lanes * self.threads
        return self.threads if self.reads_weights_once and enough else 1

    @property
    def strip_threads(self) -> int:
        """Those that share out its pixels."""
        return self.threads // self.panel_threads

    @cached_property
    def strip_rows(self) -> int:
        """Rows of the output that are finished together."""
        height, width = self.kernel.output.size
        if self.flat or self.kernel.stages[-1].role is not Role.DENSE:
            return 1
        if self.reads_weights_once:
            return ceil(height / self.strip_threads)
        enough = (rows for rows in (1, 2, 4) if height % rows == 0 and rows * width >= STRIP_PIXELS)
        return next(enough, 2 - height % 2)

    @property
    def strips_per_thread(self) -> int:
        """Of a flat kernel."""
        read = sum(source.root.nbytes(self.target) for source in self.kernel.stages[-1].sources)
        return max(1, round(read / STRIP_BYTES / self.strip_threads))

    def strip_tiles(self, columns: int) -> int:
        """Of a flat kernel whose tiles have so many pixels."""
        strips = self.strips_per_thread * self.strip_threads
        return ceil(self.kernel.output.pixels / columns / strips)

    def geometry(self, node: Node) -> tuple[Extents, Extents]:
        """The extents and strides of a stored tensor."""
        (height, width), pitch = self.size(node), node.pitch(self.target)
        if node.planar:
            return (node.channels, width, height), (node.pixels, 1, width)
        return (node.width(self.target), width, height), (1, pitch, pitch * width)

    def per_channel(self, values: np.ndarray) -> np.ndarray:
        """With zeros for the channels that only fill the last vectors."""
        filling = self.target.padded(len(values)) - len(values)
        return np.pad(values, [(0, filling)] + [(0, 0)] * (values.ndim - 1))

    @cached_property
    def constants(self) -> dict[tuple[Node, str], np.ndarray]:
        return {(node, name): array for node in self.kernel.nodes for name, array in node.constants(self).items()}


def _fix(buffer: Any, extents: Extents, strides: Extents, aligned: bool) -> None:
    """Shapes are constants, so every address is one too."""
    for axis, (extent, stride) in enumerate(zip(extents, strides, strict=True)):
        buffer.dim(axis).set_bounds(0, extent).set_stride(stride)
    if aligned:
        buffer.set_host_alignment(CACHE_LINE)


def _buffer(dtype: np.dtype, extents: Extents, strides: Extents, aligned: bool) -> hl.ImageParam:
    buffer = hl.ImageParam(halide_type(dtype), len(extents))
    _fix(buffer, extents, strides, aligned)
    return buffer


def _constant(array: np.ndarray) -> hl.ImageParam:
    """Its extents are left open, since a prefetch may run on into the next layer's weights."""
    buffer = hl.ImageParam(halide_type(array.dtype), array.ndim)
    for axis, stride in enumerate(np.cumprod([1, *array.shape[:0:-1]]).tolist()):
        buffer.dim(axis).set_min(0).set_stride(stride)
    buffer.set_host_alignment(CACHE_LINE)
    return buffer


class Pipeline:
    """Constants are arguments, so only their shapes are compiled in."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.target, kernel = layout, layout.target, layout.kernel
        self.constants = {key: _constant(array) for key, array in layout.constants.items()}
        self.inner: dict[Node, Any] = {}  # what an operator's define() leaves for its schedule()
        self.prefetches: dict[Node, list[Prefetch]] = defaultdict(list)  # likewise
        self.funcs: dict[Node, Any] = {
            node: _buffer(node.dtype, *self.geometry(node), aligned=not node.planar) for node in kernel.inputs
        }
        self.arguments = [*self.funcs.values(), *self.constants.values()]
        for stage in kernel.stages:
            self.funcs[stage.root] = self._define(stage)
        self.output = self.funcs[kernel.output]
        _fix(self.output.output_buffer(), *self.geometry(kernel.output), aligned=not kernel.output.planar)

    def geometry(self, node: Node) -> tuple[Extents, Extents]:
        """An operator that works out addresses for itself sees each tensor as one run of memory."""
        if getattr(self.layout.kernel.output, "uses_addresses", False):
            return (node.nbytes(self.target) // node.dtype.itemsize,), (1,)
        return self.layout.geometry(node)

    def _define(self, stage: Stage) -> hl.Func:
        if stage.role is Role.COPY:
            return stage.root.define(self)
        values = {
            source.root: self.funcs[source.root][(c, 0, 0) if source.root.pixels == 1 else (c, x, y)]
            for source in stage.sources
        }
        for node in stage.nodes:
            operands = [values[source] for source in node.inputs] if node.role is Role.ELEMENTWISE else []
            values[node] = node.define(self, *operands)
        func = hl.Func(stage.kind)
        func[c, x, y] = values[stage.root]
        assert func.type() == halide_type(stage.root.dtype)  # a wider one would overrun its place in the arena
        return func

    def read_clamped(
        self, source: Node, column: hl.Expr, row: hl.Expr, channel: hl.Expr | hl.Var | int = c
    ) -> tuple[hl.Expr, hl.Expr, hl.Expr]:
        """The nearest value inside `source`, and whether the column and the row are inside already."""
        height, width = source.size
        value = self.funcs[source][channel, hl.clamp(hl.likely(column), 0, width - 1), hl.clamp(row, 0, height - 1)]
        return value, (column >= 0) & (column < width), (row >= 0) & (row < height)

    def lanes(self, node: Node, func: hl.Func) -> int:
        """The most of `node`'s channels that `func` can store as one vector."""
        return gcd(node.width(self.target), self.target.lanes * 4 // func.type().bytes())

    def vectorise_channels(self, node: Node, func: hl.Func) -> None:
        lanes = self.lanes(node, func)
        func.align_bounds(c, lanes).vectorize(c, lanes, ROUND_UP)
