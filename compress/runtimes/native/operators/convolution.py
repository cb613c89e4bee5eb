"""Dense convolutions, in floats or integers.

A *tile* of outputs stays in registers while the sum runs: a few vectors of channels for a few pixels. The weights for
a tile's channels form a *panel*, packed in the order that the loop reads them:

    panel, kernel row, kernel column, run of input channels, output channel in the panel, input channel in the run

A *run* is the neighbouring channels that the target's integer instruction sums in each lane. In floats it is one.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import ceil, gcd

import halide as hl
import numpy as np

from compress.runtimes.native.node import FLOAT, Constants, Node, Role, Window
from compress.runtimes.native.operators.byte_pairs import BLOCK, PairSums
from compress.runtimes.native.operators.elementwise import PIECEWISE_LINEAR, Unary
from compress.runtimes.native.operators.indices import Index, Indices
from compress.runtimes.native.operators.parts import Part
from compress.runtimes.native.operators.tiles import Tile, best_tile
from compress.runtimes.native.pipeline import (
    HEAVY_BYTES,
    SHIFT,
    Layout,
    Pipeline,
    c,
    ci,
    panel,
    unroll_vectors,
    x,
    xi,
    y,
    yi,
)
from compress.runtimes.native.prefetch import Prefetch
from compress.runtimes.native.targets import LINE_FLOATS

L1_WEIGHTS = 12 << 10  # weights this small stay in the first-level cache, beside the pixels that stream past
STREAMS = 4
MOST_UNROLLED_TAPS = 7
EPILOGUE_REGISTERS = 6  # for a polynomial's coefficients, which LLVM would keep at the cost of spilling the sums
PREFETCHED_PIXELS = 400  # with more than this to share them, the wait for the weights hardly counts


@dataclass(frozen=True)
class Quantisation:
    rescale: np.ndarray  # for each output channel, what one unit of the integer sum is worth
    run: int


def _has_many_constants(node: Node) -> bool:
    return isinstance(node, Unary) and node.function not in PIECEWISE_LINEAR


@dataclass(frozen=True)
class _Loop:
    """One update of the sums: some of the runs of one input."""

    domain: hl.RDom  # over the channels of a run, the runs that are loaded together, such loads, columns and rows
    loads: int
    prefetches: list[Prefetch]
    loaded: hl.Func | None = None  # the inputs, if they wait in registers
    pairs: PairSums | None = None


@dataclass(eq=False, kw_only=True, repr=False)
class Conv(Node):
    """It checks no bounds: a pass gives it padded inputs."""

    window: Window
    parts: list[Part]  # one for each input
    bias: np.ndarray
    quantisation: Quantisation | None = None

    role = Role.DENSE

    @property
    def needs_rows(self) -> bool:
        return not self.window.kernel == self.window.stride == (1, 1)

    @property
    def macs(self) -> int:
        return self.pixels * sum(part.weight.size for part in self.parts)

    @property
    def weight_bytes(self) -> int:
        return sum(part.weight.nbytes for part in self.parts)

    @property
    def run(self) -> int:
        return self.quantisation.run if self.quantisation else 1

    @property
    def bundle(self) -> int:
        return self.parts[0].bundle

    @property
    def pairs_bytes(self) -> bool:
        return self.parts[0].scales is not None

    def _fits_blocks(self, count: int) -> bool:
        return self.pairs_bytes and sum(part.weight[0].size for part in self.parts) <= count * BLOCK * self.run

    @property
    def _is_one_block(self) -> bool:
        """Its sums need no loop, so a panel's weights can stay in registers while the pixels pass."""
        return self._fits_blocks(1)

    @property
    def _rescales(self) -> bool:
        """Whether it turns integer sums into floats."""
        return self.quantisation is not None and self.dtype == FLOAT

    def keep_integers(self) -> np.ndarray:
        """Give out the integer sums themselves from now on. Returns what one unit of them is worth."""
        assert self.quantisation
        self.dtype, rescale = np.dtype("int32"), self.quantisation.rescale
        self.bias = np.rint(self.bias / rescale).clip(-(2**30), 2**30).astype(self.dtype)
        return rescale

    def absorb_affine(self, scale: np.ndarray, shift: np.ndarray) -> bool:
        self.bias = self.bias * scale + shift
        if self.quantisation:
            self.quantisation = replace(self.quantisation, rescale=self.quantisation.rescale * scale)
        else:
            self.parts = [replace(part, weight=part.weight * scale[:, None, None, None]) for part in self.parts]
        return True

    def _run_starts(self) -> list[Indices]:
        return [
            Indices(f"starts{number}", part.channels[: part.weight.shape[-1] : self.run])
            for number, part in enumerate(self.parts)
        ]

    def tile(self, layout: Layout) -> Tile:
        target, stage = layout.target, next(stage for stage in layout.kernel.stages if stage.anchor is self)
        rows = layout.strip_rows if stage is layout.kernel.stages[-1] else 1
        vectors = gcd(target.padded(self.channels), self.bundle) // target.lanes  # that one tile may span
        if target.lanes == 16 and any(map(_has_many_constants, stage.nodes)):
            target = replace(target, registers=target.registers - EPILOGUE_REGISTERS)
        region = rows, layout.size(self)[1]
        if self._is_one_block and vectors % 2 == 0:  # narrowing the sums is half of the work, and takes two at once
            return Tile(2, min(4, region[1]), 1)
        if self._fits_blocks(2) and vectors == 3:  # likewise, for a whole pixel
            return Tile(3, min(2, region[1]), 1)
        return best_tile(vectors, region, target, self.quantisation is not None, layout.panel_threads)

    @property
    def finishes_pixels_first(self) -> bool:
        """Or else each panel of weights passes over all pixels before the next one does."""
        return self.weight_bytes <= L1_WEIGHTS and not self._is_one_block

    def settings(self, layout: Layout) -> object:
        return self.weight_bytes, self.bundle, [starts.settings() for starts in self._run_starts()]

    def constants(self, layout: Layout) -> Constants:
        packed, panel_width = {"bias": layout.per_channel(self.bias)}, self.tile(layout).vectors * layout.target.lanes

        def in_panels(values: np.ndarray) -> np.ndarray:
            return np.moveaxis(layout.per_channel(values).reshape(-1, panel_width, *values.shape[1:]), 1, -2)

        if self._rescales:
            assert self.quantisation
            packed["rescale"] = layout.per_channel(self.quantisation.rescale)
        for number, (part, starts) in enumerate(zip(self.parts, self._run_starts(), strict=True)):
            in_runs = part.weight.reshape(*part.weight.shape[:3], len(starts), self.run)
            packed |= {f"weight{number}": in_panels(in_runs), **starts.constants()}
            if part.scales is not None:
                packed[f"scales{number}"] = in_panels(part.scales)
        return packed

    def _product(self, value: hl.Expr, weight: hl.Expr) -> hl.Expr:
        if not self.quantisation:
            return value * weight
        if weight.type().bits() == 8:  # the form that Halide turns into a dot product
            return hl.i32(hl.i16(value) * hl.i16(weight))
        return hl.i32(value) * hl.i32(weight)

    def _prefetches(self, pipeline: Pipeline, name: str, together: int = 1) -> list[Prefetch]:
        """Each tile fetches an equal share of the next panel, or the first would wait for all of it."""
        layout, tile = pipeline.layout, self.tile(pipeline.layout)
        heavy = self.weight_bytes > HEAVY_BYTES and self.pixels <= PREFETCHED_PIXELS
        if not heavy or self is not layout.kernel.stages[-1].anchor or layout.target.architecture != "x86":
            return []
        across, down = layout.size(self)[1] // tile.columns, layout.strip_rows // tile.rows
        own_tile = y % down * across + x  # here, x and y count tiles
        weight, (run, column, row) = pipeline.constants[self, name], (hl.Var() for _ in range(3))
        rows, columns, runs = layout.constants[self, name].shape[1:4]
        step, steps = (row * columns + column) * runs + run, rows * columns * runs
        panel_width = tile.vectors * layout.target.lanes
        share = ceil(panel_width / (across * down))  # in each step, in output channels
        first = (own_tile * steps + step) * share
        return [
            Prefetch(weight, (run, column, row, x, y, panel), (0, first + offset, 0, 0, 0, panel + 1))
            for offset in range(0, share * together, LINE_FLOATS)
        ]

    def _read(self, pipeline: Pipeline, number: int, run: Index, channel: Index, column: Index, row: Index) -> hl.Expr:
        """`channel` counts from the start of `run`."""
        source, starts = self.inputs[number], self._run_starts()[number]
        last_start = pipeline.geometry(source)[0][0] - self.run
        first = starts.below(last_start + 1, pipeline, self, run)
        if self.bundle:
            panel_width = self.tile(pipeline.layout).vectors * pipeline.target.lanes
            first += hl.min(panel * panel_width // self.bundle * self.bundle, self.channels - self.bundle)
        return pipeline.funcs[source][first + channel, self.window.tap(x, column, 1), self.window.tap(y, row, 0)]

    def _accumulate(self, pipeline: Pipeline, sums: hl.Func, number: int, runs: range, together: int) -> _Loop:
        loads, kernel = len(runs) // together, self.window.kernel
        domain = hl.RDom([(0, extent) for extent in (self.run, together, loads, kernel[1], kernel[0])])
        in_run, in_load, load, column, row = (domain[axis] for axis in range(5))
        prefetches = self._prefetches(pipeline, f"weight{number}")
        if prefetches and self.pixels == self.run == 1 and loads % STREAMS == 0:
            # Memory sets the pace, and gives several parts of the panel at once faster than it gives the next panel.
            load, prefetches = load % STREAMS * (loads // STREAMS) + load // STREAMS, []

        def read(channel: hl.Expr, load: hl.Expr, column: hl.Expr, row: hl.Expr) -> hl.Expr:
            return self._read(pipeline, number, runs.start + load * together, channel, column, row)

        run, tile = runs.start + load * together + in_load, self.tile(pipeline.layout)
        zero = sum(each.zero(run, column, row, x // tile.columns, y // tile.rows, panel) for each in prefetches)
        place, loaded = (in_load * self.run + in_run + zero, load, column, row), None
        if together > 1:
            loaded, indices = hl.Func("loaded"), (c, hl.Var(), hl.Var(), hl.Var())
            loaded[*indices, x, y, panel] = read(*indices)
        value = read(*place) if loaded is None else loaded[*place, x, y, panel]
        sums[c, x, y, panel] += self._product(
            value, pipeline.constants[self, f"weight{number}"][in_run, c, run, column, row, panel]
        )
        return _Loop(domain, loads, prefetches, loaded)

    def _accumulate_pairs(self, pipeline: Pipeline, sums: hl.Func, number: int, steps: range) -> _Loop:
        """The `steps` are whole blocks or a last, shorter one: of runs or, if there is only one run, of columns."""
        names, together = (f"weight{number}", f"scales{number}"), min(len(steps), BLOCK)
        weight, scales = (pipeline.constants[self, name] for name in names)
        has_one_run, (rows, columns) = self.parts[number].weight.shape[-1] == self.run, self.window.kernel

        def operands(in_run: hl.Expr, step: hl.Var, column: hl.Var, row: hl.Var) -> tuple[hl.Expr, hl.Expr]:
            run, column = (0, step) if has_one_run else (step, column)
            return self._read(pipeline, number, run, in_run, column, row), weight[in_run, c, run, column, row, panel]

        loads, pairs, tile = len(steps) // together, PairSums(operands), self.tile(pipeline.layout)
        domain = hl.RDom([(0, extent) for extent in (2, 1, loads, 1 if has_one_run else columns, rows)])
        half, _, load, column, row = (domain[axis] for axis in range(5))
        first, block = steps.start + load * together, steps.start // BLOCK + load
        ahead = dict.fromkeys(self._prefetches(pipeline, names[0], together), first)
        ahead |= dict.fromkeys(self._prefetches(pipeline, names[1]), block)
        zero = sum(each.zero(at, column, row, x // tile.columns, y // tile.rows, panel) for each, at in ahead.items())
        group = pairs.group(half, (first + each for each in range(together)), column, row)
        sums[c, x, y, panel] += hl.i32(group) * hl.i32(scales[half + zero, c, block, column, row, panel])
        return _Loop(domain, loads, list(ahead), pairs=pairs)

    def _loops(self, pipeline: Pipeline, sums: hl.Func) -> Iterator[_Loop]:
        target = pipeline.target
        for number, (source, starts) in enumerate(zip(self.inputs, self._run_starts(), strict=True)):
            if self.pairs_bytes:
                steps = range(len(starts) if len(starts) > 1 else self.window.kernel[1])
                whole = len(steps) // BLOCK * BLOCK
                for some in filter(None, (steps[:whole], steps[whole:])):
                    yield self._accumulate_pairs(pipeline, sums, number, some)
                continue
            runs, in_vectors = (
                range(len(starts)),
                target.multiplies_by_lane and starts.step == self.run and not source.planar,
            )
            together = 4 * target.lanes // (self.run * source.dtype.itemsize) if in_vectors else 1
            while 1 < together > len(runs) / 2:  # without a loop, LLVM moves the weights out of it and to the stack
                together //= 2
            while runs:  # whole vectors of runs, and then ever shorter ones for the rest
                if whole := len(runs) // together * together:
                    yield self._accumulate(pipeline, sums, number, runs[:whole], together)
                runs, together = runs[whole:], together // 2

    def define(self, pipeline: Pipeline, *values: hl.Expr) -> hl.Expr:
        panel_width, bias = self.tile(pipeline.layout).vectors * pipeline.target.lanes, pipeline.constants[self, "bias"]
        sums = hl.Func("sums")
        sums[c, x, y, panel] = hl.i32(0) if self._rescales else bias[panel * panel_width + c]
        pipeline.inner[self] = sums, list(self._loops(pipeline, sums))
        total = sums[c % panel_width, x, y, c // panel_width]
        return hl.f32(total) * pipeline.constants[self, "rescale"][c] + bias[c] if self._rescales else total

    def schedule(self, pipeline: Pipeline, func: hl.Func) -> None:
        target, tile, (sums, loops) = pipeline.target, self.tile(pipeline.layout), pipeline.inner[self]
        func.split(c, c, ci, tile.vectors * target.lanes)
        func.split(x, x, xi, tile.columns, SHIFT).split(y, y, yi, tile.rows, SHIFT)
        tile_loops = (c, x, y) if self.finishes_pixels_first else (x, y, c)
        func.reorder(ci, xi, yi, *tile_loops).never_partition([x, y])
        sums.compute_at(func, tile_loops[0]).store_in(hl.MemoryType.Register)
        narrowing = 4 // func.type().bytes()  # so many vectors of floats are packed into one before it is stored
        together = tile.vectors if self.pairs_bytes and narrowing > 1 else gcd(narrowing, tile.vectors)
        unroll_vectors(func, together * target.lanes, ci).unroll(xi).unroll(yi)
        unroll_vectors(sums, target.lanes).unroll(x).unroll(y)
        paced_by_loads = tile.vectors == 1 and not target.multiplies_by_lane
        for number, loop in enumerate(loops):
            in_run, in_load, load, column, row = (loop.domain[axis] for axis in range(5))
            update = sums.update(number).reorder(in_run, c, x, y, in_load, load, column, row)
            unroll_vectors(update, target.lanes).unroll(x).unroll(y).unroll(in_load)
            if self.run > 1:
                update.atomic().vectorize(in_run)
            for prefetch in loop.prefetches:
                requests = prefetch.schedule(sums, in_load)
                for axis, pixels in (x, tile.columns), (y, tile.rows):  # a tile that is shifted inwards lies across two
                    requests.bound_extent(axis, min(2, pixels)).unroll(axis)
            if loop.pairs is not None:
                loop.pairs.schedule(sums, target.lanes)
            elif loop.loaded is not None:
                loop.loaded.compute_at(sums, load).store_in(hl.MemoryType.Register).vectorize(c).unroll(x).unroll(y)
            elif paced_by_loads and 1 < self.window.kernel[1] <= MOST_UNROLLED_TAPS:
                update.reorder(column, x, y, in_load, load).unroll(column)  # so that neighbours share them
            elif loop.loads <= 4 and self.needs_rows:  # too short to repay a branch
                update.unroll(load)
            elif target.multiplies_by_lane:
                continue
            elif loop.loads % 2 == 0 and loop.loads > 8 and target.registers > 16:  # with fewer, the longer body spills
                update.unroll(load, 2)
