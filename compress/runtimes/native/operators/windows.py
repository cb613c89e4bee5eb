"""Sliding windows over each channel alone: depthwise convolutions and max pooling."""

from dataclasses import dataclass
from functools import reduce
from math import ceil, prod

import halide as hl
import numpy as np

from compress.runtimes.native.node import Constants, Node, Role, Window
from compress.runtimes.native.operators.elementwise import LARGEST
from compress.runtimes.native.pipeline import SHIFT, Layout, Pipeline, c, ci, x, xi, y
from compress.runtimes.native.targets import LATENCY, PORTS, Target

MOST_COLUMNS = 14
MOST_UNROLLED_COLUMNS, MOST_UNROLLED_TAPS = 9, 25  # of a window; more would only lengthen the compile


@dataclass(eq=False, kw_only=True, repr=False)
class _Sliding(Node):
    window: Window

    role = Role.WINDOW

    def _tap(self, pipeline: Pipeline, column: hl.Expr, row: hl.Expr) -> tuple[hl.Expr, hl.Expr, hl.Expr]:
        return pipeline.read_clamped(self.inputs[0], self.window.tap(x, column, 1), self.window.tap(y, row, 0))

    def _schedule_tiles(self, func: hl.Func, lanes: int, columns: int) -> None:
        """Channels are the inner loop, so that memory is walked in order. Only the tiles at the edges check bounds."""
        func.split(c, c, ci, lanes).split(x, x, xi, columns, SHIFT).reorder(ci, xi, c, x, y).vectorize(ci).unroll(xi)
        if self.shape[1] <= 2 * columns:
            func.unroll(x)


@dataclass(eq=False, kw_only=True, repr=False)
class Depthwise(_Sliding):
    """Rows outside the map are read from its edge, and meet an extra row of weights that is all zeros."""

    weight: np.ndarray  # channels × kernel rows × kernel columns
    bias: np.ndarray

    @property
    def macs(self) -> int:
        return self.pixels * self.weight.size

    def absorb_affine(self, scale: np.ndarray, shift: np.ndarray) -> bool:
        self.weight, self.bias = self.weight * scale[:, None, None], self.bias * scale + shift
        return True

    def constants(self, layout: Layout) -> Constants:
        weight = np.pad(layout.per_channel(self.weight), [(0, 0), (0, 1), (0, 0)])
        vectors = weight.reshape(-1, layout.target.lanes, *weight.shape[1:])
        return {"weight": np.moveaxis(vectors, 1, -1), "bias": layout.per_channel(self.bias)}

    def define(self, pipeline: Pipeline, *values: hl.Expr) -> hl.Expr:
        sums, (rows, columns), lanes = hl.Func("sums"), self.window.kernel, pipeline.target.lanes
        domain = hl.RDom([(0, columns), (0, rows)])
        column, row = domain.x, domain.y
        value, column_inside, row_inside = self._tap(pipeline, column, row)
        weight = pipeline.constants[self, "weight"][c % lanes, column, hl.select(row_inside, row, rows), c // lanes]
        sums[c, x, y] = pipeline.constants[self, "bias"][c]
        sums[c, x, y] += hl.select(column_inside, hl.likely(value), 0) * weight
        pipeline.inner[self] = sums, domain
        return sums[c, x, y]

    def _columns(self, target: Target) -> int:
        """How many neighbouring outputs are computed at once. They share inputs and weights."""
        width, weights = self.shape[1], min(self.window.kernel[1], MOST_UNROLLED_COLUMNS)
        most = min(width, MOST_COLUMNS, target.registers - weights - 3)
        return min(range(1, most + 1), key=lambda count: ceil(width / count) * (max(count, PORTS * LATENCY - 1) + 2))

    def schedule(self, pipeline: Pipeline, func: hl.Func) -> None:
        self._schedule_tiles(func, pipeline.target.lanes, self._columns(pipeline.target))
        sums, domain = pipeline.inner[self]
        column, row = domain.x, domain.y
        sums.compute_at(func, c).store_in(hl.MemoryType.Register).vectorize(c).unroll(x)
        update = sums.update().vectorize(c).unroll(x)
        if self.window.kernel[1] <= MOST_UNROLLED_COLUMNS:
            update.reorder(c, column, x, row).unroll(column)
        else:
            update.reorder(c, x, column, row)


@dataclass(eq=False, kw_only=True, repr=False)
class MaxPool(_Sliding):
    """A tap outside the map repeats one inside the same window, which leaves the maximum as it is."""

    def define(self, pipeline: Pipeline, *values: hl.Expr) -> hl.Expr:
        if prod(self.window.kernel) <= MOST_UNROLLED_TAPS:
            return reduce(
                hl.max, (self._tap(pipeline, column, row)[0] for row, column in np.ndindex(self.window.kernel))
            )
        peak, domain = hl.Func("peak"), hl.RDom([(0, side) for side in self.window.kernel[::-1]])
        peak[c, x, y] = hl.f32(-LARGEST)
        peak[c, x, y] = hl.max(peak[c, x, y], self._tap(pipeline, domain.x, domain.y)[0])
        pipeline.inner[self] = peak
        return peak[c, x, y]

    def schedule(self, pipeline: Pipeline, func: hl.Func) -> None:
        self._schedule_tiles(func, pipeline.target.lanes, 1)
        if self in pipeline.inner:
            pipeline.inner[self].compute_at(func, c).store_in(hl.MemoryType.Register).vectorize(c).update().vectorize(c)
