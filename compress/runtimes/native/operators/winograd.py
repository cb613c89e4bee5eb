"""Dense 3×3 convolutions with a stride of 1, in floats, by Winograd's method (Lavin and Gray, 2016).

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

    panel, point's row, point's column, input channel, output channel in the panel
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from math import ceil

import halide as hl
import numpy as np

from compress.runtimes.native.node import FLOAT, Constants, Node, Role, Size, Window
from compress.runtimes.native.operators.convolution import Part
from compress.runtimes.native.operators.indices import Indices
from compress.runtimes.native.pipeline import GUARD, Layout, Pipeline, c, lane, unroll_vectors, x, xi, y, yi
from compress.runtimes.native.targets import CACHE_LINE, LATENCY, PORTS, Target

# By the side of a tile. The last point is always infinity. Points in ± pairs share half of their arithmetic, and these
# two, whose powers stay near 1 and are exact in binary, round less than the textbook's 1 and 2.
NEAR, FAR = 0.625, 1.5
POINTS = {2: (0, 1, -1), 4: (0, NEAR, -NEAR, FAR, -FAR)}

LINE_FLOATS = CACHE_LINE // FLOAT.itemsize
L2_BYTES = 1 << 20
MOST_TILES = 64  # in a block; more would only push its patches out of the cache
MEMORY_RATE, L3_RATE, L2_RATE = 8, 16, 64  # bytes in a cycle
PATCH_CYCLES, TILE_CYCLES = 4, 2  # of the transforms, for each point of a vector of channels
PREFETCH_BYTES = 256 << 10

f32 = hl.f32
row, column, tile, group, panel, step, ahead = map(hl.Var, ("row", "column", "tile", "group", "panel", "step", "ahead"))
block_x, block_y, task, panel_task = map(hl.Var, ("block_x", "block_y", "task", "panel_task"))


def _filter_matrix(side: int) -> np.ndarray:
    """G: a filter's polynomial at each point, over the denominator of that point's Lagrange polynomial."""
    points = POINTS[side]
    denominators = [[np.prod([point - other for other in points if other != point])] for point in points]
    return np.vstack([np.vander(points, 3, increasing=True) / denominators, [0, 0, 1]])


def _patch_transform(d: Sequence[hl.Expr]) -> list[hl.Expr]:
    """Bᵀ d. Each row of Bᵀ holds the coefficients of the polynomial whose roots are the other finite points."""
    if len(d) == 4:
        return [d[2] - d[0], d[2] + d[1], d[2] - d[1], d[3] - d[1]]
    constant, quadratic = f32(NEAR**2 * FAR**2), f32(NEAR**2 + FAR**2)
    at_zero, at_infinity = (d[first] * constant - d[first + 2] * quadratic + d[first + 4] for first in (0, 1))
    at_pairs = []
    for point, other in (NEAR, FAR), (FAR, NEAR):
        even, odd = d[4] - d[2] * f32(other**2), d[3] - d[1] * f32(other**2)
        at_pairs += [even + odd * f32(point), even - odd * f32(point)]
    return [at_zero, *at_pairs, at_infinity]


def _tile_transform(m: Sequence[hl.Expr]) -> list[hl.Expr]:
    """Aᵀ m. Row k of Aᵀ holds the k-th power of each point, and infinity counts only in the last."""
    if len(m) == 4:
        return [m[0] + m[1] + m[2], m[1] - m[2] + m[3]]
    near, far = (m[1] + m[2], m[1] - m[2]), (m[3] + m[4], m[3] - m[4])  # for even powers, and for odd ones
    first, *middle, last = (near[k % 2] * f32(NEAR**k) + far[k % 2] * f32(FAR**k) for k in range(4))
    return [first + m[0], *middle, last + m[5]]


@dataclass(frozen=True)
class Work:
    """All that the choice of a plan depends on."""

    size: Size
    inputs: int  # channels that are summed
    transformed: int  # vectors of input channels that hold them
    outputs: int  # vectors of output channels
    target: Target
    threads: int


@dataclass(frozen=True)
class Plan:
    side: int  # of a tile
    rows: int  # of tiles in a block
    columns: int
    vectors: int  # in a panel
    group: int  # tiles in a group
    panel_tasks: int = 1  # threads that share a block by panels. Each transforms its patches for itself.

    @property
    def patch(self) -> int:
        return self.side + 2

    @property
    def groups(self) -> int:
        return ceil(self.rows * self.columns / self.group)

    @property
    def tiles(self) -> int:
        """In a block, with those that only fill its last group."""
        return self.groups * self.group

    def share(self, work: Work) -> tuple[int, int]:
        """The rows of blocks and the panels that one thread takes."""
        block_rows, panels = ceil(work.size[0] / (self.side * self.rows)), work.outputs // self.vectors
        return ceil(block_rows / (work.threads // self.panel_tasks)), ceil(panels / self.panel_tasks)

    def cycles(self, work: Work) -> float:
        """An estimate for one thread's share."""
        (block_rows, panels), points, vector_bytes = self.share(work), self.patch**2, work.target.lanes * FLOAT.itemsize
        blocks, sums = block_rows * ceil(work.size[1] / (self.side * self.columns)), self.group * self.vectors
        # One input is broadcast in a cycle. Then comes the loop's own cost, and slack for its loads.
        channel = max(sums / PORTS, self.group, LATENCY) + 0.5 + (self.group + 2 * self.vectors) / 16
        products = blocks * panels * points * self.groups * (work.inputs * channel + sums + LATENCY)
        per_point = work.transformed * PATCH_CYCLES + panels * self.vectors * TILE_CYCLES
        transforms = blocks * self.tiles * points * per_point

        weight_bytes = panels * points * work.inputs * self.vectors * vector_bytes
        patch_bytes = self.tiles * points * work.transformed * vector_bytes
        weight_rate = L2_RATE if weight_bytes + 2 * patch_bytes < L2_BYTES else L3_RATE
        patch_rate = L2_RATE if patch_bytes < L2_BYTES else L3_RATE
        loads = weight_bytes * (1 / MEMORY_RATE + (blocks - 1) / weight_rate)
        loads += blocks * panels * patch_bytes / patch_rate
        return transforms + max(products, loads) + min(products, loads) / 4  # the two overlap, but not wholly


def _plans(work: Work) -> Iterator[Plan]:
    def even_splits(count: int) -> list[int]:
        return sorted({ceil(count / pieces) for pieces in range(1, count + 1)})

    widths = [vectors for vectors in range(1, 5) if work.outputs % vectors == 0]
    panel_tasks = [tasks for tasks in range(1, work.threads + 1) if work.threads % tasks == 0]
    for side in POINTS:
        for rows, columns in product(*(even_splits(ceil(pixels / side)) for pixels in work.size)):
            if rows * columns > MOST_TILES:
                continue
            for vectors, tiles, tasks in product(widths, even_splits(rows * columns), panel_tasks):
                if (tiles + 1) * vectors < work.target.registers:  # the sums, a row of weights, and one input
                    yield Plan(side, rows, columns, vectors, tiles, tasks)


@cache
def best_plan(work: Work) -> Plan:
    return min(_plans(work), key=lambda plan: plan.cycles(work))


def _whole_vectors(part: Part, lanes: int) -> range:
    """The channels of the input that are transformed."""
    return range(int(part.channels[0]) // lanes * lanes, (int(part.channels[-1]) // lanes + 1) * lanes)


def _zero_outside(value: hl.Expr, position: hl.Expr, extent: int) -> hl.Expr:
    return hl.select((position >= 0) & (position < extent), value, 0)


@dataclass(frozen=True)
class _Operands:
    """The functions behind one part's matrix products."""

    half_patches: hl.Func  # Bᵀ d
    patches: hl.Func  # Bᵀ d B
    weights: hl.Func
    channel: hl.RVar


@dataclass(eq=False, kw_only=True, repr=False)
class Winograd(Node):
    """It pads its inputs itself, as it transforms them."""

    window: Window
    parts: list[Part]  # one for each input
    bias: np.ndarray

    role = Role.WHOLE

    @property
    def macs(self) -> int:
        """Of the direct sum, so that counts do not depend on the method."""
        return self.pixels * sum(part.weight.size for part in self.parts)

    def absorb_affine(self, scale: np.ndarray, shift: np.ndarray) -> bool:
        self.bias = self.bias * scale + shift
        for part in self.parts:
            part.weight = part.weight * scale[:, None, None, None]
        return True

    def work(self, target: Target, threads: int = 1) -> Work:
        inputs, lanes = sum(len(part.channels) for part in self.parts), target.lanes
        transformed = sum(len(_whole_vectors(part, lanes)) for part in self.parts) // lanes
        return Work(self.size, inputs, transformed, target.padded(self.channels) // lanes, target, threads)

    def plan(self, layout: Layout) -> Plan:
        return best_plan(self.work(layout.target, layout.threads))

    def _channels(self, number: int, lanes: int) -> Indices:
        """Where a part's channels are among those that are transformed."""
        part = self.parts[number]
        return Indices(f"channels{number}", part.channels - _whole_vectors(part, lanes).start)

    def settings(self, layout: Layout) -> object:
        lanes = layout.target.lanes
        return self.plan(layout), [
            (_whole_vectors(part, lanes), self._channels(number, lanes).settings())
            for number, part in enumerate(self.parts)
        ]

    def constants(self, layout: Layout) -> Constants:
        plan, lanes = self.plan(layout), layout.target.lanes
        matrix, panel_width = _filter_matrix(plan.side), plan.vectors * lanes
        packed = {"bias": layout.per_channel(self.bias)}
        for number, part in enumerate(self.parts):
            panels = layout.per_channel(part.weight).reshape(-1, panel_width, 9, len(part.channels))
            taps = np.moveaxis(panels, 1, -1).reshape(len(panels), 9, -1)
            points = np.kron(matrix, matrix) @ taps  # G g Gᵀ, in doubles so that it is rounded once
            packed[f"weight{number}"] = points.astype(FLOAT).reshape(-1, panel_width)
            packed |= self._channels(number, lanes).constants()
        return packed

    def _define_patches(self, pipeline: Pipeline, plan: Plan, number: int) -> tuple[hl.Func, hl.Func]:
        """Loads outside the map go to its edge, and are replaced by zeros."""
        source, first = self.inputs[number], _whole_vectors(self.parts[number], pipeline.target.lanes).start
        (height, width), place = source.size, (tile, block_x, block_y)
        top = (block_y * plan.rows + tile // plan.columns) * plan.side - self.window.padding[0]
        left = (block_x * plan.columns + tile % plan.columns) * plan.side - self.window.padding[1]

        def pixel(down: int) -> hl.Expr:
            nearest = hl.clamp(left + column, 0, width - 1), hl.clamp(top + down, 0, height - 1)
            return _zero_outside(pipeline.funcs[source][first + c, *nearest], top + down, height)

        half, patches = hl.Func("half_patches"), hl.Func("patches")
        half[c, column, row, *place] = hl.mux(row, _patch_transform([pixel(down) for down in range(plan.patch)]))
        along_row = [_zero_outside(half[c, across, row, *place], left + across, width) for across in range(plan.patch)]
        patches[c, column, row, *place] = hl.mux(column, _patch_transform(along_row))
        return half, patches

    def _define_weights(self, pipeline: Pipeline, plan: Plan, number: int) -> hl.Func:
        """With `ahead` at 1, it names the weights to prefetch: each group takes an equal share of the next point's."""
        count, weights = len(self.parts[number].channels), hl.Func("weights")
        point = (panel * plan.patch + row) * plan.patch + column
        upcoming = count + (group * count + step) // plan.groups
        index = point * count + hl.select(ahead == 0, step, upcoming)
        weights[c, ahead, step, group, column, row, panel] = pipeline.constants[self, f"weight{number}"][c, index]
        return weights

    def define(self, pipeline: Pipeline, *values: hl.Expr) -> hl.Expr:
        plan, lanes, operands = self.plan(pipeline.layout), pipeline.target.lanes, []
        sums, products, half_tiles = map(hl.Func, ("sums", "products", "half_tiles"))
        point, place = (column, row), (tile, block_x, block_y)
        sums[c, *point, panel, *place] = f32(0)
        for number, part in enumerate(self.parts):
            half_patches, patches = self._define_patches(pipeline, plan, number)
            weights, domain = self._define_weights(pipeline, plan, number), hl.RDom([(0, len(part.channels))])
            channel = self._channels(number, lanes).below(len(_whole_vectors(part, lanes)), pipeline, self, domain.x)
            weight = weights[c, 0, domain.x, tile // plan.group, *point, panel]
            sums[c, *point, panel, *place] += patches[channel, *point, *place] * weight
            operands.append(_Operands(half_patches, patches, weights, domain.x))
        products[c, *point, panel, *place] = sums[c, *point, panel, *place]
        pipeline.inner[self] = operands, sums, products, half_tiles

        # In `half_tiles`, x and y count tiles.
        panel_width, side = plan.vectors * lanes, plan.side
        in_block = y % plan.rows * plan.columns + x % plan.columns, x // plan.columns, y // plan.rows
        down = [products[c % panel_width, column, each, c // panel_width, *in_block] for each in range(plan.patch)]
        half_tiles[c, *point, x, y] = hl.mux(row, _tile_transform(down))
        along_row = [half_tiles[c, each, y % side, x // side, y // side] for each in range(plan.patch)]
        return hl.mux(x % side, _tile_transform(along_row)) + pipeline.constants[self, "bias"][c]

    def schedule(self, pipeline: Pipeline, func: hl.Func) -> None:
        layout, lanes, (operands, sums, products, half_tiles) = (
            pipeline.layout,
            pipeline.target.lanes,
            pipeline.inner[self],
        )
        plan, work = self.plan(layout), self.work(layout.target, layout.threads)
        (block_rows, panels), panel_width = plan.share(work), plan.vectors * lanes

        def keep_for_block(stored: hl.Func, level: hl.Var, channels: int) -> None:
            """Its strides are odd numbers of cache lines, which spreads tiles and points over the cache's sets."""
            stored.compute_at(func, level).hoist_storage(func, task).store_in(hl.MemoryType.Heap).never_partition_all()
            stored.bound(c, 0, channels).bound(tile, 0, plan.tiles).bound_extent(block_x, 1).bound_extent(block_y, 1)
            stored.reorder_storage(c, tile, column, row).bound_storage(tile, plan.tiles | 1)
            stored.bound_storage(c, (ceil(channels / LINE_FLOATS) | 1) * LINE_FLOATS)

        func.split(c, c, lane, lanes).split(c, panel, c, plan.vectors).split(panel, panel_task, panel, panels, GUARD)
        func.split(x, x, xi, plan.side, GUARD).split(x, block_x, x, plan.columns, GUARD)
        func.split(y, y, yi, plan.side, GUARD).split(y, block_y, y, plan.rows, GUARD)
        func.split(block_y, task, block_y, block_rows, GUARD)
        func.reorder(lane, xi, yi, c, x, y, panel, block_x, block_y, task, panel_task).never_partition_all()
        func.vectorize(lane).unroll(xi).unroll(yi).fuse(task, panel_task, task)
        if layout.threads > 1:
            func.parallel(task)
        half_tiles.compute_at(func, c).store_in(hl.MemoryType.Stack).bound(row, 0, plan.side)
        half_tiles.bound_extent(c, lanes).bound_extent(x, 1).bound_extent(y, 1)
        half_tiles.reorder(c, row, column).vectorize(c).unroll(row).unroll(column)

        keep_for_block(products, panel, panel_width)
        products.bound_extent(panel, 1).split(tile, group, tile, plan.group).reorder(c, tile, group, column, row)
        unroll_vectors(products, lanes).unroll(tile)
        unroll_vectors(sums.compute_at(products, group).store_in(hl.MemoryType.Register), lanes).unroll(tile)
        for number, (part, own) in enumerate(zip(self.parts, operands, strict=True)):
            unroll_vectors(sums.update(number).reorder(c, tile, own.channel), lanes).unroll(tile)
            keep_for_block(own.patches, block_x, len(_whole_vectors(part, lanes)))
            own.patches.split(c, c, lane, lanes).reorder(lane, column, row, c, tile)
            own.patches.vectorize(lane).unroll(column).unroll(row)
            own.half_patches.compute_at(own.patches, c).store_in(hl.MemoryType.Stack)
            own.half_patches.reorder(c, row, column).vectorize(c).unroll(row).unroll(column)
            packed = pipeline.constants[self, f"weight{number}"]
            if layout.constants[self, f"weight{number}"].nbytes > PREFETCH_BYTES:
                # Halide prefetches properly only a line at a time.
                own.weights.compute_at(sums, own.channel).store_in(hl.MemoryType.Register).bound_extent(group, 1)
                own.weights.split(c, c, xi, min(LINE_FLOATS, panel_width), hl.TailStrategy.ShiftInwards).unroll(c)
                unroll_vectors(own.weights, lanes, xi)
                faultless = hl.PrefetchBoundStrategy.NonFaulting
                own.weights.prefetch(image=packed, at=c, strategy=faultless, **{"from": ahead})
