"""The mean or the maximum of each channel's map, or of each pixel's channels."""

import operator
from dataclasses import dataclass
from typing import Any, Literal

import halide as hl

from compress.runtimes.native.node import Node, Role
from compress.runtimes.native.operators.elementwise import LARGEST
from compress.runtimes.native.pipeline import Layout, Pipeline, c, ci, unroll_vectors, x, y

LONGEST_SUM = 4096  # a running sum of many more floats is too large to take in the last digits of the next


@dataclass(eq=False, kw_only=True, repr=False)
class _Reduction(Node):
    function: Literal["mean", "max"]

    @property
    def kind(self) -> str:
        return self.function

    @property
    def _start(self) -> hl.Expr:
        return hl.f32(0 if self.function == "mean" else -LARGEST)

    def _accumulator(self, indices: tuple[hl.Var, ...], term: Any) -> hl.Func:
        func, combine = hl.Func(self.function), operator.add if self.function == "mean" else hl.max
        func[indices] = self._start
        func[indices] = combine(func[indices], term)
        return func

    def _finish(self, total: Any, count: int) -> hl.Expr:
        return total * hl.f32(1 / count) if self.function == "mean" else total


@dataclass(eq=False, kw_only=True, repr=False)
class GlobalPool(_Reduction):
    role = Role.POOLING

    @property
    def needs_rows(self) -> bool:
        """A large map is summed row by row."""
        return self.inputs[0].pixels > LONGEST_SUM

    def define(self, pipeline: Pipeline, *values: hl.Expr) -> hl.Expr:
        """Backwards: it starts on what was written last, and ends on what is read next, so both are still in cache."""
        source = self.inputs[0]
        height, width = pipeline.layout.size(source)
        columns, rows = hl.RDom([(0, width)]), hl.RDom([(0, height)])
        of_row = self._accumulator((c, y), pipeline.funcs[source][c, width - 1 - columns.x, y])
        total = self._accumulator((c,), of_row[c, height - 1 - rows.x])
        pipeline.inner[self] = of_row, columns, total, rows
        return self._finish(total[c], source.pixels)

    def schedule(self, pipeline: Pipeline, func: hl.Func) -> None:
        """As many vectors as fit in registers are summed in one walk over the map."""
        target, (of_row, columns, total, rows) = pipeline.target, pipeline.inner[self]
        vectors = target.padded(self.channels) // target.lanes
        together = max(count for count in range(1, target.registers - 1) if vectors % count == 0)
        unroll_vectors(func.split(c, c, ci, together * target.lanes), target.lanes, ci)
        total.compute_at(func, c)
        of_row.compute_at(total, rows.x).store_in(hl.MemoryType.Register)
        for loop in (total, of_row, total.update().reorder(c, rows.x), of_row.update().reorder(c, columns.x)):
            unroll_vectors(loop, target.lanes)


@dataclass(eq=False, kw_only=True, repr=False)
class ChannelPool(_Reduction):
    """It has one channel. Each lane takes its share of the input's channels, and then the lanes are combined."""

    role = Role.WHOLE

    def settings(self, layout: Layout) -> object:
        return "of channels"

    def define(self, pipeline: Pipeline, *values: hl.Expr) -> hl.Expr:
        source, lanes = self.inputs[0], pipeline.target.lanes
        vectors, across = hl.RDom([(0, -(-source.channels // lanes))]), hl.RDom([(0, lanes)])
        channel = vectors.x * lanes + c
        value = hl.select(channel < source.channels, pipeline.funcs[source][channel, x, y], self._start)
        of_lane = self._accumulator((c, x, y), value)
        total = self._accumulator((x, y), of_lane[across.x, x, y])
        pipeline.inner[self] = of_lane, total, across
        return self._finish(total[x, y], source.channels)

    def schedule(self, pipeline: Pipeline, func: hl.Func) -> None:
        of_lane, total, across = pipeline.inner[self]
        pipeline.vectorise_channels(self, func)
        of_lane.compute_at(func, x).store_in(hl.MemoryType.Register).vectorize(c).update().vectorize(c)
        total.compute_at(func, x).store_in(hl.MemoryType.Register).update().atomic().vectorize(across.x)
