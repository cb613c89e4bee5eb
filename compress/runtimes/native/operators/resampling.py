"""Operators that only read their input at other places: padding, resizing, and one channel spread over many."""

from dataclasses import dataclass
from functools import reduce
from operator import add, or_
from typing import Any, Literal, NamedTuple

import halide as hl
import numpy as np

from compress.runtimes.native.node import Constants, Node, Role, Size
from compress.runtimes.native.operators.elementwise import to_level
from compress.runtimes.native.pipeline import SHIFT, Layout, Pipeline, c, halide_type, x, xi, y
from compress.runtimes.native.prefetch import Prefetch
from compress.runtimes.native.targets import LINE_FLOATS, Target

PREFETCHED_BYTES, ROWS_AHEAD = 64 << 10, 4  # an image is read in short bursts, which the CPU does not foresee
IMAGE_RUN, FILLS_A_RUN = 4, (3, 4)  # the bytes of a pixel in int8, and the numbers of channels that repay them


class Stacking(NamedTuple):
    """One plane of an image, with the rows that a window covers standing in for channels."""

    plane: int
    stride: int
    dilation: int


@dataclass(eq=False, kw_only=True, repr=False)
class Pad(Node):
    """Zeros around the input, which starts at `padding`. It may be cut short after that, to this node's size."""

    padding: Size = (0, 0)
    zero: np.ndarray | None = None  # in a quantised tensor, what stands for it in each channel
    stacking: Stacking | None = None

    role = Role.LIGHT

    @property
    def needs_rows(self) -> bool:
        return True

    def settings(self, layout: Layout) -> object:
        return self.padding, self.stacking

    def constants(self, layout: Layout) -> Constants:
        return {} if self.zero is None else {"zero": layout.per_channel(self.zero)}

    def _plane_and_row(self, channel: hl.Var | int) -> tuple[Any, Any]:
        if not self.stacking:
            return channel, y
        return self.stacking.plane, y * self.stacking.stride + channel * self.stacking.dilation

    def _padded(self, pipeline: Pipeline, channel: hl.Var | int) -> hl.Expr:
        top, left = self.padding
        zero = 0 if self.zero is None else pipeline.constants[self, "zero"][channel]
        (source,) = self.inputs
        plane, row = self._plane_and_row(channel)
        value, column_inside, row_inside = pipeline.read_clamped(source, x - left, row - top, plane)
        if source.planar and source.nbytes(pipeline.target) > PREFETCHED_BYTES:
            height, width = source.size
            plane, row = self._plane_and_row(c)
            ahead = plane, hl.min(x * LINE_FLOATS, width - 1), hl.min(row + ROWS_AHEAD, height - 1)
            prefetch = Prefetch(pipeline.funcs[source], (x, c, y), ahead)
            pipeline.prefetches[self].append(prefetch)
            value += prefetch.zero(x // LINE_FLOATS, channel, y)
        return hl.select(column_inside, hl.likely(hl.select(row_inside, value, zero)), zero)

    def define(self, pipeline: Pipeline, *values: hl.Expr) -> hl.Expr:
        return self._padded(pipeline, c)

    def _prefetch(self, pipeline: Pipeline, func: hl.Func) -> None:
        for prefetch in pipeline.prefetches[self]:
            prefetch.schedule(func, y)

    def schedule(self, pipeline: Pipeline, func: hl.Func) -> None:
        if self.planar:
            func.reorder_storage(x, y, c).split(x, x, xi, min(pipeline.target.lanes, self.shape[1]), SHIFT)
            func.reorder(xi, x, c).vectorize(xi)
            self._prefetch(pipeline, func)
            return
        pipeline.vectorise_channels(self, func)
        (top, left), width = self.padding, self.inputs[0].shape[1]
        has_border = left > 0 or self.shape[1] > width
        has_inside = top < self.shape[0] and min(width, self.shape[1] - left) > 1
        if has_border and has_inside:  # Halide insists on finding both parts
            func.always_partition([x])


@dataclass(eq=False, kw_only=True, repr=False)
class ImageBytes(Pad):
    """A planar image, padded, as four bytes for each pixel, which is one run for a dot-product instruction."""

    scale: np.ndarray
    shift: np.ndarray

    def width(self, target: Target) -> int:
        return IMAGE_RUN

    def constants(self, layout: Layout) -> Constants:
        return {"scale": self.scale, "shift": self.shift}

    def define(self, pipeline: Pipeline, *values: hl.Expr) -> hl.Expr:
        """A pixel is put together in one 32-bit word, which needs no shuffles."""
        word, (scale, shift) = hl.Func("word"), (pipeline.constants[self, name] for name in ("scale", "shift"))
        scaled = (self._padded(pipeline, colour) * scale[colour] + shift[colour] for colour in range(self.channels))
        levels = (to_level(value, 0, 255, 0, np.dtype("int32")) << 8 * colour for colour, value in enumerate(scaled))
        word[x, y] = hl.reinterpret(hl.UInt(32), reduce(or_, levels)) ^ hl.u32(pipeline.target.offset) * 0x01010101
        pipeline.inner[self] = word
        return hl.extract_bits(halide_type(self.dtype), word[x, y], 8 * c)

    def schedule(self, pipeline: Pipeline, func: hl.Func) -> None:
        func.bound(c, 0, IMAGE_RUN).split(x, x, xi, min(pipeline.target.lanes, self.shape[1]), SHIFT)
        func.fuse(c, xi, xi).vectorize(xi)  # the form in which Halide sees that the bytes stay where they are
        self._prefetch(pipeline, func)
        pipeline.inner[self].compute_at(func, x).store_in(hl.MemoryType.Register).vectorize(x)


@dataclass(eq=False, kw_only=True, repr=False)
class Upsample(Node):
    function: Literal["nearest", "bilinear"]
    align_corners: bool

    role = Role.LIGHT

    @property
    def needs_rows(self) -> bool:
        return True

    def settings(self, layout: Layout) -> object:
        return self.function

    def _sample_points(self, axis: int) -> np.ndarray:
        old, new = self.inputs[0].shape[axis], self.shape[axis]
        if self.function == "nearest":  # in PyTorch's own precision, which decides the ties
            return np.floor(np.arange(new, dtype=np.float32) * np.float32(old / new))
        if self.align_corners:
            return np.linspace(0, old - 1, new)
        return ((np.arange(new) + 0.5) * old / new - 0.5).clip(0)

    def constants(self, layout: Layout) -> Constants:
        """For each position of each axis: its two neighbours in the input, and the share of the second."""
        tables = {}
        for axis, name in enumerate(("rows", "columns")):
            before, share = np.divmod(self._sample_points(axis), 1)
            tables[name] = np.minimum([before, before + 1], self.inputs[0].shape[axis] - 1).astype(np.int32)
            tables[f"{name}_share"] = share.astype(np.float32)
        return tables

    def _taps(self, pipeline: Pipeline, name: str, position: hl.Var, extent: int) -> list[tuple[hl.Expr, hl.Expr]]:
        table, share = pipeline.constants[self, name], pipeline.constants[self, f"{name}_share"][position]
        before, after = (hl.unsafe_promise_clamped(table[position, side], 0, extent - 1) for side in (0, 1))
        return [(before, 1 - share), (after, share)] if self.function == "bilinear" else [(before, 1)]

    def define(self, pipeline: Pipeline, *values: hl.Expr) -> hl.Expr:
        source, (height, width) = pipeline.funcs[self.inputs[0]], self.inputs[0].size

        def along_row(row: hl.Expr) -> hl.Expr:
            taps = self._taps(pipeline, "columns", x, width)
            return reduce(add, (source[c, column, row] * share for column, share in taps))

        return reduce(add, (along_row(row) * share for row, share in self._taps(pipeline, "rows", y, height)))


@dataclass(eq=False, kw_only=True, repr=False)
class Spread(Node):
    """Every channel is the input's `channel`."""

    channel: int

    role = Role.LIGHT

    def settings(self, layout: Layout) -> object:
        return self.channel

    def define(self, pipeline: Pipeline, *values: hl.Expr) -> hl.Expr:
        return pipeline.funcs[self.inputs[0]][self.channel, x, y]
