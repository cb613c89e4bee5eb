"""Pointwise convolutions that skip the zeros which a ReLU leaves in their input.

Pixels differ in where their zeros are, so a tile is one pixel by as many output channels as the registers hold. Each
weight is then loaded for a single multiply-add, which only the first-level cache can keep up with. So the input
channels are taken a *block* at a time, and all pixels pass over a panel's weights for one block before the next.
Each block of each pixel has a *mask*, with a bit for each channel that is not zero.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from itertools import accumulate
from math import ceil
from operator import or_

import halide as hl
import numpy as np

from compress.runtimes.native.node import Constants
from compress.runtimes.native.operators.convolution import Conv
from compress.runtimes.native.operators.copies import Run, with_run
from compress.runtimes.native.operators.tiles import Tile
from compress.runtimes.native.pipeline import GUARD, Layout, Pipeline, c, ci, lane, panel, strip, unroll_vectors, x, y
from compress.runtimes.native.prefetch import Prefetch
from compress.runtimes.native.targets import LINE_FLOATS, Target

LANES, WORD, BLOCK = 8, 32, 64  # the channels of a vector, of half a mask, and of a mask
block, word = hl.Var("block"), hl.Var("word")
AT = (x, y, block)
Value = Callable[[hl.Expr], hl.Expr]  # an input at `AT`, by its place in the block


def panel_vectors(channels: int, target: Target) -> int:
    """The widest tile that divides them and leaves a register for the input."""
    vectors = target.padded(channels) // target.lanes
    return max(count for count in range(1, target.registers) if vectors % count == 0)


@dataclass(frozen=True)
class _Segment:
    """Input channels that one loop takes, in blocks of equal size. The last block is shifted inwards."""

    runs: list[Run]

    @property
    def channels(self) -> int:
        return sum(run.length for run in self.runs)

    @property
    def blocks(self) -> int:
        return ceil(self.channels / BLOCK)

    @property
    def size(self) -> int:
        return ceil(self.channels / self.blocks / LANES) * LANES

    @property
    def start(self) -> hl.Expr:
        """Of `block`."""
        return hl.min(block * self.size, self.channels - self.size)


class _Masks:
    """Halide cannot ask for a vector's bits, so each lane sets its own, and the lanes are then combined."""

    def __init__(self, value: Value, segment: _Segment) -> None:
        def bit(number: hl.Expr) -> hl.Expr:
            place = word * WORD + number
            is_set = (place < segment.size) & (hl.reinterpret(hl.Int(32), value(hl.min(place, segment.size - 1))) != 0)
            return hl.select(is_set, hl.u32(1) << hl.u32(number), hl.u32(0))

        self.words, self.of_lane, self.bits, self.count = map(hl.Func, ("words", "of_lane", "bits", "count"))
        self.words[lane, word, *AT] = reduce(or_, (bit(first + lane) for first in range(0, WORD, LANES)))
        self.of_lane[lane, *AT] = hl.u64(self.words[lane, 0, *AT]) | hl.u64(self.words[lane, 1, *AT]) << WORD
        not_taken_yet = ~hl.u64(0) << hl.u64(block * segment.size - segment.start)
        self.bits[*AT] = not_taken_yet & reduce(or_, (self.of_lane[each, *AT] for each in range(LANES)))
        self.count[*AT] = hl.i32(hl.popcount(self.bits[*AT]))

    def schedule(self, all_panels: hl.LoopLevel, tile: hl.LoopLevel) -> None:
        self.bits.compute_at(all_panels).reorder(block, x).never_partition_all()
        self.words.compute_at(self.bits, block).store_in(hl.MemoryType.Register).vectorize(lane).unroll(word)
        self.of_lane.compute_at(self.bits, block).store_in(hl.MemoryType.Register).vectorize(lane)
        self.count.compute_at(tile).store_in(hl.MemoryType.Register)


class _BlockSums:
    """Of a tile over the set bits of one mask, the lowest first.

    A loop can carry only what it updates. So each sum is paired with the bits that are left, and those of one more
    channel than the panel has are the ones that are read. LLVM drops the others, and that channel's sum.
    """

    def __init__(
        self, value: Value, weight: Callable[[hl.RVar, hl.Expr], hl.Expr], masks: _Masks, width: int, size: int
    ) -> None:
        self.func, self.domain = hl.Func("of_block"), hl.RDom([(0, width + 1), (0, size)])
        channel, term = self.domain.x, self.domain.y
        self.domain.where(term < masks.count[*AT])  # Halide makes this the loop's extent
        self.func[c, *AT, panel] = hl.f32(0), masks.bits[*AT]
        so_far, left = self.func[channel, *AT, panel][0], self.func[width, *AT, panel][1]
        place = hl.unsafe_promise_clamped(hl.i32(hl.count_trailing_zeros(left)), 0, size - 1)
        self.func[channel, *AT, panel] = so_far + value(place) * weight(channel, place), left & (left - 1)

    def schedule(self, tile: hl.LoopLevel) -> None:
        vector, in_vector = hl.RVar("vector"), hl.RVar("in_vector")
        update = self.func.compute_at(tile).store_in(hl.MemoryType.Register).unroll(c).update()
        update.allow_race_conditions().split(self.domain.x, vector, in_vector, LANES, GUARD)
        update.vectorize(in_vector).unroll(vector)


@dataclass(frozen=True)
class _Loop:
    """One update of the sums."""

    blocks: hl.RDom
    copy: hl.Func | None
    masks: _Masks
    of_block: _BlockSums
    prefetches: list[Prefetch]


@dataclass(eq=False, kw_only=True, repr=False)
class SparseConv(Conv):
    """In floats. It reads one run of neighbouring channels from each input, and at least a block of them in all."""

    @property
    def _copies(self) -> bool:
        """Each block ends in a mispredicted branch, so runs that would not fill one are copied together first."""
        return any(len(part.channels) < BLOCK for part in self.parts)

    @property
    def kind(self) -> str:
        return "gather+sparse" if self._copies else "sparse"

    @property
    def finishes_pixels_first(self) -> bool:
        return False

    def tile(self, layout: Layout) -> Tile:
        return Tile(panel_vectors(self.channels, layout.target), 1, 1)

    def _panel_width(self, target: Target) -> int:
        return panel_vectors(self.channels, target) * target.lanes

    @property
    def _segments(self) -> list[_Segment]:
        firsts = accumulate((len(part.channels) for part in self.parts), initial=0)
        runs = [
            Run(number, int(part.channels[0]), first, len(part.channels))
            for number, (part, first) in enumerate(zip(self.parts, firsts, strict=False))
        ]
        return [_Segment(runs)] if self._copies else [_Segment([run]) for run in runs]

    def constants(self, layout: Layout) -> Constants:
        """The weights by panel, input channel, and output channel in the panel."""
        weight = layout.per_channel(np.concatenate([part.weight[:, 0, 0] for part in self.parts], axis=1))
        in_panels = weight.reshape(-1, self._panel_width(layout.target), weight.shape[1])
        return {"bias": layout.per_channel(self.bias), "weight": in_panels.transpose(0, 2, 1)}

    def _next_block(self, pipeline: Pipeline, segment: _Segment) -> list[Prefetch]:
        """Each pixel fetches an equal share of its weights."""
        layout, weight = pipeline.layout, pipeline.constants[self, "weight"]
        if not layout.flat:
            return []
        pixels, row = layout.strip_tiles(1), segment.runs[0].write + (block + 1) * segment.size
        lines = ceil(segment.size * self._panel_width(layout.target) / LINE_FLOATS / pixels)
        firsts = ((x % pixels * lines + line) * LINE_FLOATS for line in range(lines))
        return [Prefetch(weight, (*AT, panel), (first, row, panel)) for first in firsts]

    def _accumulate_segment(self, pipeline: Pipeline, sums: hl.Func, segment: _Segment) -> _Loop:
        run, copy = segment.runs[0], hl.Func("copy") if self._copies else None
        if copy is not None:
            copy[c, *AT] = reduce(partial(with_run, pipeline, self.inputs, segment.start + c), segment.runs, hl.f32(0))

        def value(place: hl.Expr) -> hl.Expr:
            source = pipeline.funcs[self.inputs[run.source]]
            return source[run.read + segment.start + place, x, y] if copy is None else copy[place, *AT]

        def weight(channel: hl.RVar, place: hl.Expr) -> hl.Expr:
            return pipeline.constants[self, "weight"][channel, run.write + segment.start + place, panel]

        blocks, masks = hl.RDom([(0, segment.blocks)]), _Masks(value, segment)
        of_block = _BlockSums(value, weight, masks, self._panel_width(pipeline.target), segment.size)
        prefetches = self._next_block(pipeline, segment)
        zero = sum(each.zero(x, y, blocks.x, panel) for each in prefetches)
        sums[c, x, y, panel] += of_block.func[c + zero, x, y, blocks.x, panel][0]
        return _Loop(blocks, copy, masks, of_block, prefetches)

    def define(self, pipeline: Pipeline, *values: hl.Expr) -> hl.Expr:
        sums, width = hl.Func("sums"), self._panel_width(pipeline.target)
        sums[c, x, y, panel] = pipeline.constants[self, "bias"][panel * width + c]
        pipeline.inner[self] = sums, [self._accumulate_segment(pipeline, sums, each) for each in self._segments]
        return sums[c % width, x, y, c // width]

    def schedule(self, pipeline: Pipeline, func: hl.Func) -> None:
        (sums, loops), is_last = pipeline.inner[self], self is pipeline.layout.kernel.stages[-1].anchor
        all_panels, tile = hl.LoopLevel(func, strip if is_last else hl.Var.outermost()), hl.LoopLevel(sums, x)
        func.split(c, c, ci, self._panel_width(pipeline.target)).reorder(ci, x, y, c).never_partition([x, y])
        unroll_vectors(func, LANES, ci)
        unroll_vectors(sums.compute_at(func, c), LANES)
        for number, (loop, segment) in enumerate(zip(loops, self._segments, strict=True)):
            if loop.copy is not None:
                loop.copy.compute_at(all_panels).bound(c, 0, segment.size).bound(block, 0, segment.blocks)
                unroll_vectors(loop.copy.reorder(c, block, x, y), LANES).unroll(block).never_partition_all()
            unroll_vectors(sums.update(number).reorder(c, x, y, loop.blocks.x), LANES).never_partition_all()
            loop.masks.schedule(all_panels, tile)
            loop.of_block.schedule(tile)
            for prefetch in loop.prefetches:
                prefetch.schedule(sums, x)
