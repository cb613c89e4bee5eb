"""Exact 8-bit sums on AVX2, which has no dot product.

`vpmaddubsw` multiplies 32 bytes at once, but adds each two neighbouring products in 16 bits, and saturates. Here a
*group* of eight weights shares such a 16-bit sum: the same half of each run in a *block* of four. Each group has a
scale of its own, just large enough that neither its positive nor its negative bytes add up to more than 128. No input
can then overflow the sum, and the `vpmaddwd` that widens it applies the scale at no cost:

    Σ weight·level = Σ over groups of scale · Σ byte·level,    where weight = scale · byte
"""

from collections.abc import Callable, Iterable
from functools import reduce
from operator import add

import halide as hl
import numpy as np

from compress.runtimes.native.pipeline import c, panel, unroll_vectors, x, y

BLOCK = 4
GROUP_LIMIT, LARGEST_BYTE = 128, 127  # 128 · 255 is still below 2¹⁵
TOTAL_SCALE = 1 << 13  # of an output channel's groups, so that its sum stays within about 2²⁸
half, step = hl.Var("half"), hl.Var("step")


def _grouped(weight: np.ndarray) -> np.ndarray:
    """Outputs × rows × columns × channels, with the channels as blocks × runs × halves × 2."""
    if weight.shape[-1] == 4:  # one run, as in an image: a block takes it from neighbouring columns
        weight = weight.reshape(*weight.shape[:2], 1, -1)
    filled = np.pad(weight, [(0, 0)] * 3 + [(0, -weight.shape[-1] % (4 * BLOCK))])
    return filled.reshape(*weight.shape[:3], -1, BLOCK, 2, 2)


def _least_scales(groups: np.ndarray) -> np.ndarray:
    members = np.moveaxis(groups, (-3, -1), (0, 1)).reshape(2 * BLOCK, *groups.shape[:-3], 2)
    sizes = np.abs(members)
    larger_side = (sizes.sum(axis=0) + np.abs(members.sum(axis=0))) / 2
    return np.maximum(larger_side / GROUP_LIMIT, sizes.max(axis=0) / LARGEST_BYTE)


def unit(weights: Iterable[np.ndarray]) -> np.ndarray:
    """For each output channel, what a scale of 1 should be worth."""
    totals = [_least_scales(_grouped(weight)).sum(axis=(1, 2, 3, 4)) for weight in weights]
    return np.sum(totals, axis=0) / TOTAL_SCALE


def split(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The bytes, their groups' scales, and the products of the two, which are the whole numbers near `weight`."""
    groups = _grouped(weight)
    scales = np.ceil(_least_scales(groups)).clip(1)
    small = np.rint(groups / scales[..., None, :, None])
    while (over := _least_scales(small) > 1).any():  # rounding took them beyond the limit
        scales[over] += np.ceil(scales[over] / (GROUP_LIMIT / BLOCK))
        small = np.rint(groups / scales[..., None, :, None])

    def ungrouped(values: np.ndarray) -> np.ndarray:
        length = weight[0, 0].size // groups.shape[2]
        return values.reshape(*groups.shape[:3], -1)[..., :length].reshape(weight.shape)

    return ungrouped(small), scales.astype(np.int16), ungrouped(small * scales[..., None, :, None])


class PairSums:
    """`operands` gives a level and a byte, for a channel of a run, a step along the blocks, a column and a row."""

    def __init__(self, operands: Callable[..., tuple[hl.Expr, hl.Expr]]) -> None:
        self.func, self.pair, column, row = hl.Func("pairs"), hl.RDom([(0, 2)]), hl.Var(), hl.Var()
        place = half, c, step, column, row, x, y, panel
        product = hl.widening_mul(*operands(2 * half + self.pair.x, step, column, row))
        self.func[*place] = hl.i16(0)
        self.func[*place] = hl.saturating_add(self.func[*place], product)  # the form that becomes vpmaddubsw

    def group(self, own_half: hl.RVar, steps: Iterable[hl.Expr], column: hl.RVar, row: hl.RVar) -> hl.Expr:
        return reduce(add, (self.func[own_half, c, each, column, row, x, y, panel] for each in steps))

    def schedule(self, sums: hl.Func, lanes: int) -> None:
        self.func.compute_at(sums, x).store_in(hl.MemoryType.Register)
        update = self.func.update().reorder(self.pair.x, half, c, x, y, step)
        for stage in self.func, update.atomic(override_associativity_test=True).vectorize(self.pair.x):
            unroll_vectors(stage, lanes).vectorize(half).unroll(step).unroll(x).unroll(y)
