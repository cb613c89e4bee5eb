"""Copies, for when the channels or the elements of a tensor are not where its reader needs them."""

from dataclasses import dataclass
from functools import partial, reduce
from itertools import pairwise
from typing import NamedTuple

import halide as hl
import numpy as np

from compress.runtimes.native.node import Constants, Node, Role
from compress.runtimes.native.operators.indices import Index, Indices
from compress.runtimes.native.pipeline import (
    GUARD,
    ROUND_UP,
    SHIFT,
    Layout,
    Pipeline,
    c,
    ci,
    halide_type,
    unroll_vectors,
    x,
    xi,
    y,
)
from compress.runtimes.native.targets import LINE_FLOATS, Target

SHORTEST_RUN = 4  # channels on average, for a run to be moved as vectors
PIXELS_TOGETHER = 8  # which share the look-up of each channel's place
TRANSPOSED_ROWS = 16  # moved together, so that both sides use whole cache lines


class Run(NamedTuple):
    source: int
    read: int  # the first channel
    write: int
    length: int


def with_run(pipeline: Pipeline, inputs: list[Node], write: Index, others: hl.Expr, run: Run) -> hl.Expr:
    """The channel `write` of a copy: from `run` if that has it, or else from `others`.

    A vector that holds only part of a run reaches beyond the pixel, and perhaps into the arena's margin.
    """
    source = inputs[run.source]
    channel = hl.unsafe_promise_clamped(write + (run.read - run.write), 0, source.channels - 1)
    is_inside = (write >= run.write) & (write < run.write + run.length)
    return hl.select(is_inside, pipeline.funcs[source][channel, x, y], others)


@dataclass(eq=False, kw_only=True, repr=False)
class Gather(Node):
    """Whole channels of each input. Those that nothing is written to are zero."""

    moves: list[tuple[np.ndarray, np.ndarray]]  # for each input: the channels to read, and where to write them

    role = Role.COPY

    @property
    def _runs(self) -> list[Run]:
        """The moves as runs of neighbouring channels, if they are long enough to be taken as vectors."""
        runs = []
        for number, (read, write) in enumerate(self.moves):
            breaks = np.flatnonzero((np.diff(read) != 1) | (np.diff(write) != 1)) + 1
            for first, end in pairwise([0, *breaks, len(read)]):
                runs.append(Run(number, int(read[first]), int(write[first]), int(end - first)))
        few = len(runs) <= max(len(self.inputs), self.channels // SHORTEST_RUN)
        in_a_loop = self.pixels > LINE_FLOATS  # Halide refuses a load at a constant index below zero
        return runs if few and in_a_loop and not any(source.planar for source in self.inputs) else []

    def _indices(self) -> list[tuple[Indices, Indices]]:
        return [
            (Indices(f"read{number}", read), Indices(f"write{number}", write))
            for number, (read, write) in enumerate(self.moves)
        ]

    def settings(self, layout: Layout) -> object:
        return self._runs or [each.settings() for pair in self._indices() for each in pair]

    def constants(self, layout: Layout) -> Constants:
        indices = [] if self._runs else [each for pair in self._indices() for each in pair]
        return {name: table for each in indices for name, table in each.constants().items()}

    def define(self, pipeline: Pipeline, *values: hl.Expr) -> hl.Func:
        copy, domains = hl.Func("gather"), []
        copy[c, x, y] = reduce(partial(with_run, pipeline, self.inputs, c), self._runs, hl.f32(0))
        for source, (read, write) in [] if self._runs else zip(self.inputs, self._indices(), strict=True):
            domains.append(domain := hl.RDom([(0, len(read))]))
            value = pipeline.funcs[source][read.below(source.channels, pipeline, self, domain.x), x, y]
            copy[write.below(self.channels, pipeline, self, domain.x), x, y] = value
        pipeline.inner[self] = copy, domains
        return hl.lambda_func(c, x, y, copy[c, x, y])

    def _schedule_runs(self, pipeline: Pipeline, func: hl.Func) -> None:
        """Channels are unrolled, so that each vector loads only from the runs that it holds."""
        lanes, (copy, _) = pipeline.target.lanes, pipeline.inner[self]
        if not self.planar:
            unroll_vectors(func, lanes)
            return
        func.split(x, x, xi, lanes, SHIFT).split(c, c, ci, min(lanes, self.channels), SHIFT)
        func.reorder(xi, ci, x, c).vectorize(xi).unroll(ci).never_partition_all()
        if len(self._runs) > 1:
            func.unroll(c)
        copy.compute_at(func, x).store_in(hl.MemoryType.Register).vectorize(c, lanes, ROUND_UP).unroll(x)

    def schedule(self, pipeline: Pipeline, func: hl.Func) -> None:
        """A few pixels are put together at a time."""
        if self._runs:
            return self._schedule_runs(pipeline, func)
        lanes, (copy, domains) = pipeline.target.lanes, pipeline.inner[self]
        channels, width, _ = pipeline.geometry(self)[0]
        func.split(x, x, xi, min(PIXELS_TOGETHER, width), SHIFT).reorder(c, xi, x).never_partition([x])
        if self.planar and self.pixels > 1:
            func.unroll(xi).reorder(xi, c)
        else:
            func.vectorize(c, min(lanes, channels), SHIFT)
        copy.compute_at(func, x).align_bounds(c, lanes).vectorize(c, lanes)
        for number, (source, (read, write)) in enumerate(zip(self.inputs, self._indices(), strict=True)):
            update = copy.update(number).unroll(x)
            if read.is_run and write.is_run and not source.planar:
                update.vectorize(domains[number].x, lanes, GUARD)
            else:
                update.reorder(x, domains[number].x)


@dataclass(frozen=True)
class Grid:
    """Elements of a tensor, as the sums of a row's and a column's (pixel, channel)."""

    rows: np.ndarray
    columns: np.ndarray

    def addresses(self, name: str, node: Node, target: Target) -> tuple[Indices, Indices]:
        strides = (1, node.pixels) if node.planar else (node.pitch(target), 1)
        return Indices(f"{name}_rows", self.rows @ strides), Indices(f"{name}_columns", self.columns @ strides)


@dataclass(eq=False, kw_only=True, repr=False)
class Remap(Node):
    """Any elements of each input, to any places. Reshapes, transposes, crops and reflections all come to this."""

    moves: list[tuple[Grid, Grid]]  # for each input: the elements to read, and where to write them

    role = Role.COPY
    uses_addresses = True

    def places_of_channels(self) -> np.ndarray | None:
        """The channel that each channel of its only input goes to, if none goes to several, as in a pixel shuffle."""
        if len(self.inputs) > 1 or self.inputs[0].planar:
            return None
        read, write = (np.add.outer(grid.rows[:, 1], grid.columns[:, 1]) for grid in self.moves[0])
        places = np.zeros(self.inputs[0].channels, int)
        places[read] = write
        return places if (places[read] == write).all() else None

    def _indices(self, target: Target) -> list[tuple[Indices, ...]]:
        """For each input: the rows and the columns to read, then those to write."""
        return [
            (*read.addresses(f"read{number}", source, target), *write.addresses(f"write{number}", self, target))
            for number, (source, (read, write)) in enumerate(zip(self.inputs, self.moves, strict=True))
        ]

    def settings(self, layout: Layout) -> object:
        return [each.settings() for own in self._indices(layout.target) for each in own]

    def constants(self, layout: Layout) -> Constants:
        indices = (each for own in self._indices(layout.target) for each in own)
        return {name: table for each in indices for name, table in each.constants().items()}

    def define(self, pipeline: Pipeline, *values: hl.Expr) -> hl.Func:
        def address(node: Node, rows: Indices, columns: Indices) -> hl.Expr:
            (count,), _ = pipeline.geometry(node)
            total = rows.at(pipeline, self, row) + columns.at(pipeline, self, column)
            return hl.unsafe_promise_clamped(total, 0, count - 1)

        copy, runs = hl.Func("remap"), []
        # Stale bytes in the channels that only fill a vector could be denormal, and slow its readers.
        kind = halide_type(self.dtype)
        copy[c] = hl.cast(kind, 0) if self._has_filling(pipeline.target) else hl.undef(kind)
        for source, indices in zip(self.inputs, self._indices(pipeline.target), strict=True):
            read_rows, read_columns, write_rows, write_columns = indices
            in_runs = read_columns.is_run and write_columns.is_run and len(read_columns) > 1
            block = 1 if in_runs else min(TRANSPOSED_ROWS, len(read_rows))
            domain = hl.RDom([(0, block), (0, len(read_columns)), (0, -(-len(read_rows) // block))])
            row, column = hl.min(domain.z * block, len(read_rows) - block) + domain.x, domain.y
            copy[address(self, write_rows, write_columns)] = pipeline.funcs[source][
                address(source, read_rows, read_columns)
            ]
            runs.append((column, len(read_columns)) if in_runs else None)
        pipeline.inner[self] = runs
        return copy

    def _has_filling(self, target: Target) -> bool:
        return not self.planar and target.padded(self.channels) != self.channels

    def schedule(self, pipeline: Pipeline, func: hl.Func) -> None:
        lanes = pipeline.target.lanes
        if self._has_filling(pipeline.target):
            func.vectorize(c, lanes)
        for number, run in enumerate(pipeline.inner[self]):
            if run:  # no place is written twice, which Halide cannot see through the tables
                column, length = run
                func.update(number).allow_race_conditions().vectorize(column, min(lanes, length), GUARD)
            else:
                func.update(number).unscheduled()
