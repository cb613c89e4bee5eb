"""Dense 3×3 convolutions with a stride of 1, by Winograd's method (Lavin and Gray, 2016).

A convolution is the transpose of a product of polynomials, and such a product can be found from its values at a few
points. So a *tile* of m×m outputs Y follows from its *patch* of (m + 2)×(m + 2) inputs d, and a filter g, as

    Y = Aᵀ [(G g Gᵀ) ⊙ (Bᵀ d B)] A

That is 36 products for a tile of 4×4 where the direct sum has 144, and 16 for one of 2×2 where it has 36. Input
channels are summed inside the brackets, so each of the (m + 2)² *points* is a matrix product of tiles × inputs and
inputs × outputs. G is applied once, to the weights. A kernel takes a *block* of tiles at a time:

    transform the block's patches by B
    for each *panel* of output channels:
        for each point, and each *group* of tiles whose sums fit in registers: sum over the input channels
        transform the sums by A, and store them through the epilogue

The weights are packed in the order that those loops read them:

    panel, point's row, point's column, run of input channels, output channel in the panel, channel in the run
"""

from dataclasses import dataclass, replace
from math import ceil, gcd
from typing import ClassVar

import halide as hl
import numpy as np

from compress.runtimes.native.node import FLOAT, Constants, Node, Role, Window
from compress.runtimes.native.operators.indices import Indices
from compress.runtimes.native.operators.parts import Part
from compress.runtimes.native.operators.winograd_plan import Plan, Work, best_plan
from compress.runtimes.native.operators.winograd_points import Points
from compress.runtimes.native.pipeline import GUARD, Layout, Pipeline, c, lane, unroll_vectors, x, xi, y, yi
from compress.runtimes.native.targets import CACHE_LINE, Target

row, column, tile, group, panel, line = map(hl.Var, ("row", "column", "tile", "group", "panel", "line"))
block_x, block_y, task, panel_task = map(hl.Var, ("block_x", "block_y", "task", "panel_task"))


def _whole_vectors(part: Part, lanes: int) -> range:
    """The channels of the input that are transformed."""
    return range(int(part.channels[0]) // lanes * lanes, (int(part.channels[-1]) // lanes + 1) * lanes)


def _zero_outside(value: hl.Expr, position: hl.Expr, extent: int) -> hl.Expr:
    return hl.select((position >= 0) & (position < extent), value, 0)


def _keep_for_block(stored: hl.Func, output: hl.Func, loop: hl.Var, channels: int, plan: Plan) -> None:
    """In a buffer of each thread's own. Strides of odd numbers of cache lines spread it over the cache's sets."""
    in_line = CACHE_LINE // stored.type().bytes()
    pitch, tiles = (ceil(channels / in_line) | 1) * in_line, plan.tiles | 1
    stored.compute_at(output, loop).hoist_storage(output, task).store_in(hl.MemoryType.Heap).never_partition_all()
    stored.bound(c, 0, channels).bound(tile, 0, plan.tiles).bound_extent(block_x, 1).bound_extent(block_y, 1)
    stored.reorder_storage(c, tile, column, row).bound_storage(c, pitch).bound_storage(tile, tiles)


def _write_out(half: hl.Func, reader: hl.Func) -> None:
    """The first half of a transform, as straight-line code for each vector of channels that the second half takes."""
    half.compute_at(reader, c).store_in(hl.MemoryType.Stack)
    half.reorder(c, row, column).vectorize(c).unroll(row).unroll(column)


@dataclass(frozen=True)
class _Funcs:
    """What `define` leaves for `schedule`. Each list has an item for each part."""

    patches: list[tuple[hl.Func, hl.Func]]  # Bᵀ d, and Bᵀ d B
    domains: list[hl.RDom]  # over the channels of a run, and the runs
    sums: hl.Func  # of one group, in registers
    products: hl.Func  # the sums of a whole block, for one panel
    half_tiles: hl.Func  # Aᵀ times those


@dataclass(eq=False, kw_only=True, repr=False)
class Winograd(Node):
    """It pads its inputs itself, as it transforms them."""

    window: Window
    parts: list[Part]  # one for each input
    bias: np.ndarray

    role = Role.WHOLE
    run: ClassVar[int] = 1  # neighbouring input channels that one multiply-add sums in each lane
    # Their powers stay near 1 and are exact in binary, so they round less than the textbook's 1 and 2.
    points: ClassVar[Points] = Points(0.625, 1.5)

    @property
    def macs(self) -> int:
        """Of the direct sum, so that counts do not depend on the method."""
        return self.pixels * sum(part.weight.size for part in self.parts)

    def absorb_affine(self, scale: np.ndarray, shift: np.ndarray) -> bool:
        self.bias = self.bias * scale + shift
        self.parts = [replace(part, weight=part.weight * scale[:, None, None, None]) for part in self.parts]
        return True

    def work(self, target: Target, threads: int = 1) -> Work:
        inputs, lanes = sum(len(part.channels) for part in self.parts), target.lanes
        transformed = sum(len(_whole_vectors(part, lanes)) for part in self.parts) // lanes
        outputs = target.padded(self.channels) // lanes
        return Work(self.size, inputs // self.run, ceil(transformed / self.run), outputs, target, threads, self.run > 1)

    def plan(self, layout: Layout) -> Plan:
        return best_plan(self.work(layout.target, layout.threads))

    def _channels(self, number: int, lanes: int) -> Indices:
        """Where a part's runs start among the channels that are transformed."""
        part = self.parts[number]
        return Indices(f"channels{number}", part.channels[:: self.run] - _whole_vectors(part, lanes).start)

    def settings(self, layout: Layout) -> object:
        lanes = layout.target.lanes
        return self.plan(layout), [
            (_whole_vectors(part, lanes), self._channels(number, lanes).settings())
            for number, part in enumerate(self.parts)
        ]

    def _at_points(self, layout: Layout) -> list[np.ndarray]:
        """G g Gᵀ for each part, as panels × points × input channels × output channels, in doubles."""
        plan = self.plan(layout)
        matrix, panel_width = self.points.filter_matrix(plan.side), plan.vectors * layout.target.lanes
        filters = []
        for part in self.parts:
            panels = layout.per_channel(part.weight).reshape(-1, panel_width, 9, len(part.channels))
            taps = np.moveaxis(panels, 1, -1).reshape(len(panels), 9, -1)
            filters.append((np.kron(matrix, matrix) @ taps).reshape(len(panels), plan.points, -1, panel_width))
        return filters

    def _weights(self, layout: Layout) -> Constants:
        return {
            f"weight{number}": filters.astype(FLOAT).reshape(-1, filters.shape[-1], 1)
            for number, filters in enumerate(self._at_points(layout))
        }

    def constants(self, layout: Layout) -> Constants:
        packed = {"bias": layout.per_channel(self.bias), **self._weights(layout)}
        for number in range(len(self.parts)):
            packed |= self._channels(number, layout.target.lanes).constants()
        return packed

    def _value(self, pipeline: Pipeline, number: int, stored: hl.Expr, channel: hl.Expr) -> hl.Expr:
        """What is transformed of a part's input."""
        return stored

    def _in_floats(self, pipeline: Pipeline, total: hl.Expr) -> hl.Expr:
        """A sum at (c, column, row, panel)."""
        return total

    def _define_patches(self, pipeline: Pipeline, plan: Plan, number: int) -> tuple[hl.Func, hl.Func]:
        """Loads outside the map go to its edge, and are replaced by zeros."""
        source, first = self.inputs[number], _whole_vectors(self.parts[number], pipeline.target.lanes).start
        (height, width), place = source.size, (tile, block_x, block_y)
        top = (block_y * plan.rows + tile // plan.columns) * plan.side - self.window.padding[0]
        left = (block_x * plan.columns + tile % plan.columns) * plan.side - self.window.padding[1]

        def pixel(down: int) -> hl.Expr:
            nearest = hl.clamp(left + column, 0, width - 1), hl.clamp(top + down, 0, height - 1)
            value = self._value(pipeline, number, pipeline.funcs[source][first + c, *nearest], first + c)
            return _zero_outside(value, top + down, height)

        half, patches, transform = hl.Func("half_patches"), hl.Func("patches"), self.points.patch_transform
        half[c, column, row, *place] = hl.mux(row, transform([pixel(down) for down in range(plan.patch)]))
        along_row = [_zero_outside(half[c, across, row, *place], left + across, width) for across in range(plan.patch)]
        patches[c, column, row, *place] = hl.mux(column, transform(along_row))
        return half, patches

    def define(self, pipeline: Pipeline, *values: hl.Expr) -> hl.Expr:
        plan, lanes = self.plan(pipeline.layout), pipeline.target.lanes
        sums, products, half_tiles = map(hl.Func, ("sums", "products", "half_tiles"))
        point, place = (column, row), (tile, block_x, block_y)
        funcs = pipeline.inner[self] = _Funcs([], [], sums, products, half_tiles)
        widened = hl.i32 if self.run > 1 else hl.f32
        sums[c, *point, panel, *place] = widened(0)
        for number, part in enumerate(self.parts):
            half_patches, patches = self._define_patches(pipeline, plan, number)
            starts, transformed = self._channels(number, lanes), len(_whole_vectors(part, lanes))
            domain = hl.RDom([(0, self.run), (0, len(starts))])
            in_run, run = domain.x, domain.y
            value = patches[starts.below(transformed - self.run + 1, pipeline, self, run) + in_run, *point, *place]
            first_weight = ((panel * plan.patch + row) * plan.patch + column) * len(starts)
            weight = pipeline.constants[self, f"weight{number}"][in_run, c, first_weight + run]
            sums[c, *point, panel, *place] += widened(value) * widened(weight)
            funcs.patches.append((half_patches, patches))
            funcs.domains.append(domain)
        products[c, *point, panel, *place] = self._in_floats(pipeline, sums[c, *point, panel, *place])

        # In `half_tiles`, x and y count tiles.
        panel_width, side = plan.vectors * lanes, plan.side
        in_block = y % plan.rows * plan.columns + x % plan.columns, x // plan.columns, y // plan.rows
        down = [products[c % panel_width, column, each, c // panel_width, *in_block] for each in range(plan.patch)]
        half_tiles[c, *point, x, y] = hl.mux(row, self.points.tile_transform(down))
        along_row = [half_tiles[c, each, y % side, x // side, y // side] for each in range(plan.patch)]
        return hl.mux(x % side, self.points.tile_transform(along_row)) + pipeline.constants[self, "bias"][c]

    def _prefetch(self, pipeline: Pipeline, plan: Plan, number: int) -> None:
        """Each group fetches an equal share of the next point's weights, so that memory is read at a steady rate."""
        funcs, count = pipeline.inner[self], len(self.parts[number].channels) // self.run
        runs = funcs.domains[number].y
        # An offset can refer to the loops around it only by the full names that Halide gives them.
        channel = hl.Var(f"{funcs.sums.name()}.s{number + 1}.{runs.name()}")
        own_group = hl.Var(f"{funcs.products.name()}.s0.{tile.name()}.{group.name()}")
        upcoming = count + (own_group * count + channel) // plan.groups
        funcs.sums.update(number).prefetch(
            image=pipeline.constants[self, f"weight{number}"],
            at=line,
            offset=upcoming - channel,
            strategy=hl.PrefetchBoundStrategy.NonFaulting,
            **{"from": runs},
        )

    def _schedule_products(self, pipeline: Pipeline, plan: Plan, work: Work) -> None:
        lanes, funcs = pipeline.target.lanes, pipeline.inner[self]
        funcs.products.bound_extent(panel, 1).split(tile, group, tile, plan.group).reorder(c, tile, group, column, row)
        funcs.sums.compute_at(funcs.products, group).store_in(hl.MemoryType.Register)
        for stage in funcs.products, funcs.sums:
            unroll_vectors(stage, lanes).unroll(tile)
        for number, domain in enumerate(funcs.domains):
            update = unroll_vectors(funcs.sums.update(number), lanes).split(c, line, c, plan.line_vectors(work))
            update.reorder(domain.x, lane, c, tile, line, domain.y).unroll(c).unroll(tile).unroll(line)
            if self.run > 1:
                update.atomic().vectorize(domain.x)
            if plan.prefetches(work) and len(self.parts[number].channels) > self.run:  # or there is no loop to refer to
                self._prefetch(pipeline, plan, number)

    def schedule(self, pipeline: Pipeline, func: hl.Func) -> None:
        layout, lanes, funcs = pipeline.layout, pipeline.target.lanes, pipeline.inner[self]
        plan, work = self.plan(layout), self.work(layout.target, layout.threads)
        block_rows, panels = plan.share(work)
        # Tiles keep to their grid, so those at the far edges are computed whole and stored in part.
        func.split(x, x, xi, plan.side, GUARD).split(x, block_x, x, plan.columns, GUARD)
        func.split(y, y, yi, plan.side, GUARD).split(y, block_y, y, plan.rows, GUARD)
        func.split(c, c, lane, lanes).split(c, panel, c, plan.vectors)
        func.split(block_y, task, block_y, block_rows, GUARD).split(panel, panel_task, panel, panels, GUARD)
        func.reorder(lane, xi, yi, c, x, y, panel, block_x, block_y, task, panel_task).never_partition_all()
        func.vectorize(lane).unroll(xi).unroll(yi).fuse(task, panel_task, task)
        if layout.threads > 1:
            func.parallel(task)

        for part, (half_patches, patches) in zip(self.parts, funcs.patches, strict=True):
            transformed = len(_whole_vectors(part, lanes))
            _keep_for_block(patches, func, block_x, transformed, plan)
            patches.split(c, c, lane, gcd(transformed, self.run * lanes)).reorder(lane, column, row, c, tile)
            patches.vectorize(lane).unroll(column).unroll(row)
            _write_out(half_patches, patches)
        _keep_for_block(funcs.products, func, panel, plan.vectors * lanes, plan)
        self._schedule_products(pipeline, plan, work)
        funcs.half_tiles.bound(row, 0, plan.side).bound_extent(c, lanes).bound_extent(x, 1).bound_extent(y, 1)
        _write_out(funcs.half_tiles, func)
