"""Sliding windows over each channel alone: depthwise convolutions and max pooling."""

from dataclasses import dataclass
from functools import reduce
from math import ceil, prod

import halide as hl
import numpy as np

from compress.runtimes.native.node import Constants, Node, Role, Window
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
        func.split(c, c, ci, lanes, SHIFT).split(x, x, xi, columns, SHIFT).reorder(ci, xi, c, x, y).vectorize(
            ci
        ).unroll(xi)
        if self.shape[1] <= 2 * columns:
            func.unroll(x)


@dataclass(eq=False, kw_only=True, repr=False)
class Depthwise(_Sliding):
    """Rows outside the map are read from its edge, and meet an extra row of weights that is all zeros."""

    weight: np.ndarray  # channels × kernel rows × kernel columns
    bias: np.ndarray
    reach: np.ndarray | None = None  # for int8: each input channel's largest magnitude, or 0 if it is not used

    @property
    def macs(self) -> int:
        return self.pixels * self.weight.size

    def absorb_affine(self, scale: np.ndarray, shift: np.ndarray) -> bool:
        self.weight, self.bias = self.weight * scale[:, None, None], self.bias * scale + shift
        return True

    def _lanes(self, target: Target) -> int:
        return target.lanes

    def _weight_pitch(self, target: Target) -> int:
        return self.inputs[0].pitch(target)

    def constants(self, layout: Layout) -> Constants:
        weight = np.pad(self.weight, [(0, self._weight_pitch(layout.target) - self.channels), (0, 1), (0, 0)])
        return {"weight": np.moveaxis(weight, 0, -1), "bias": layout.per_channel(self.bias)}

    def _product(self, value: hl.Expr, weight: hl.Expr) -> hl.Expr:
        return value * weight

    def define(self, pipeline: Pipeline, *values: hl.Expr) -> hl.Expr:
        sums, (rows, columns) = hl.Func("sums"), self.window.kernel
        domain = hl.RDom([(0, columns), (0, rows)])
        column, row = domain.x, domain.y
        value, column_inside, row_inside = self._tap(pipeline, column, row)
        weight = pipeline.constants[self, "weight"][c, column, hl.select(row_inside, row, rows)]
        sums[c, x, y] = pipeline.constants[self, "bias"][c]
        sums[c, x, y] += self._product(hl.select(column_inside, hl.likely(value), 0), weight)
        pipeline.inner[self] = sums, domain
        return sums[c, x, y]

    def _columns(self, target: Target) -> int:
        """How many neighbouring outputs are computed at once. They share inputs and weights."""
        width, weights = self.shape[1], min(self.window.kernel[1], MOST_UNROLLED_COLUMNS)
        most = min(width, MOST_COLUMNS, target.registers - weights - 3)
        return min(range(1, most + 1), key=lambda count: ceil(width / count) * (max(count, PORTS * LATENCY - 1) + 2))

    def schedule(self, pipeline: Pipeline, func: hl.Func) -> None:
        self._schedule_tiles(func, self._lanes(pipeline.target), self._columns(pipeline.target))
        sums, domain = pipeline.inner[self]
        column, row = domain.x, domain.y
        sums.compute_at(func, c).store_in(hl.MemoryType.Register).vectorize(c).unroll(x)
        update = sums.update().vectorize(c).unroll(x)
        if self.window.kernel[1] <= MOST_UNROLLED_COLUMNS:
            update.reorder(c, column, x, row).unroll(column)
            # Beside a dense layer it gains too little for the longer compile.
            if self.window.kernel[0] <= 3 and all(
                stage.role is not Role.DENSE for stage in pipeline.layout.kernel.stages
            ):
                update.unroll(row)
        else:
            update.reorder(c, x, column, row)


@dataclass(eq=False, kw_only=True, repr=False)
class FixedPointDepthwise(Depthwise):
    """From 16-bit inputs to levels, in twice the lanes of floats. Weights and `rescale` are fractions of 2¹⁵."""

    rescale: np.ndarray

    @property
    def kind(self) -> str:
        return "depthwise16"

    def absorb_affine(self, scale: np.ndarray, shift: np.ndarray) -> bool:
        return False

    def _lanes(self, target: Target) -> int:
        return 2 * target.lanes

    def constants(self, layout: Layout) -> Constants:
        return super().constants(layout) | {"rescale": layout.per_channel(self.rescale)}

    def _product(self, value: hl.Expr, weight: hl.Expr) -> hl.Expr:
        return hl.i16(hl.rounding_shift_right(hl.widening_mul(value, weight), 15))  # one pmulhrsw

    def define(self, pipeline: Pipeline, *values: hl.Expr) -> hl.Expr:
        level = self._product(super().define(pipeline), pipeline.constants[self, "rescale"][c])
        return hl.u8_sat(level) if self.dtype.itemsize == 1 else hl.clamp(level, 0, 255)


@dataclass(eq=False, kw_only=True, repr=False)
class MaxPool(_Sliding):
    """A tap outside the map repeats one inside the same window, which leaves the maximum as it is."""

    def define(self, pipeline: Pipeline, *values: hl.Expr) -> hl.Expr:
        if prod(self.window.kernel) <= MOST_UNROLLED_TAPS:
            return reduce(
                hl.max, (self._tap(pipeline, column, row)[0] for row, column in np.ndindex(self.window.kernel))
            )
        peak, domain = hl.Func("peak"), hl.RDom([(0, side) for side in self.window.kernel[::-1]])
        peak[c, x, y] = self._tap(pipeline, 0, 0)[0]
        peak[c, x, y] = hl.max(peak[c, x, y], self._tap(pipeline, domain.x, domain.y)[0])
        pipeline.inner[self] = peak
        return peak[c, x, y]

    def schedule(self, pipeline: Pipeline, func: hl.Func) -> None:
        self._schedule_tiles(func, pipeline.lanes(self, func), 1)
        if self in pipeline.inner:
            pipeline.inner[self].compute_at(func, c).store_in(hl.MemoryType.Register).vectorize(c).update().vectorize(c)
