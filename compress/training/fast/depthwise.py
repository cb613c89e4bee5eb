"""Depthwise convolutions with a square window, whose gradients PyTorch is slow to work out."""

from itertools import product
from typing import Any

import halide as hl
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from compress.training.fast.linking import Definition, empty_maps, kernel, pixels
from compress.training.fast.schedule import arrays, c, extent, image_sums, n, store, totals, x, y

tap = hl.Var("tap")


def _padded(maps: hl.ImageParam, column: hl.Expr, row: hl.Expr, wanted: Any = True) -> hl.Expr:
    width, height = extent(maps, 1), extent(maps, 2)
    value = maps[c, hl.clamp(hl.likely(column), 0, width - 1), hl.clamp(row, 0, height - 1), n]
    value = hl.select((row >= 0) & (row < height) & wanted, value, hl.f32(0))
    return hl.select((column >= 0) & (column < width), hl.likely(value), hl.f32(0))


def _shifts(side: int, padding: int) -> list[tuple[int, int]]:
    """Across and down, for each tap."""
    return [(i - padding, j - padding) for j, i in product(range(side), repeat=2)]


def _filtered(filters: hl.ImageParam, seen: list[hl.Expr]) -> hl.Func:
    """A vector of channels runs along a whole row, so that its weights stay in registers."""
    weights = store([c, tap], filters[tap, c])
    total = sum((weights[c, k] * value for k, value in enumerate(seen)), hl.f32(0))
    return store([c, x, y, n], total, order=(x, c)).parallel(n)


@kernel
def _forward(side: int, stride: int, padding: int) -> Definition:
    source, filters = arrays(4, 2)
    seen = [_padded(source, x * stride + i, y * stride + j) for i, j in _shifts(side, padding)]
    return [source, filters], [_filtered(filters, seen)]


@kernel
def _backward(side: int, stride: int, padding: int) -> Definition:
    """Writes the gradients of the input and of the filters."""
    (given, source, filters), shifts = arrays(4, 4, 2), _shifts(side, padding)

    def reader(column: hl.Expr, row: hl.Expr) -> hl.Expr:
        return _padded(given, column // stride, row // stride, (column % stride == 0) & (row % stride == 0))

    each = hl.RDom([(0, extent(given, 1)), (0, extent(given, 2))])
    terms = [given[c, each.x, each.y, n] * _padded(source, each.x * stride + i, each.y * stride + j) for i, j in shifts]
    of_filters = hl.Func()
    of_filters[tap, c] = hl.mux(tap, totals(image_sums(terms, each.x, c, each.y), extent(given, 3)))
    of_filters.bound(tap, 0, len(shifts)).unroll(tap)
    return [given, source, filters], [_filtered(filters, [reader(x - i, y - j) for i, j in shifts]), of_filters]


class Depthwise(Function):
    """`window` is the side, stride and padding. `filters` is channels × taps."""

    @staticmethod
    def forward(ctx: Any, window: tuple[int, int, int], maps: Tensor, filters: Tensor) -> Tensor:
        ctx.save_for_backward(maps, filters)
        side, stride, padding = ctx.window = window
        output = empty_maps(*maps.shape[:2], *((size + 2 * padding - side) // stride + 1 for size in maps.shape[2:]))
        _forward(*window)(pixels(maps), filters, pixels(output))
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, given: Tensor) -> tuple[Tensor | None, ...]:
        maps, filters = ctx.saved_tensors
        of_maps, of_filters = empty_maps(*maps.shape), filters.new_empty(filters.shape)
        _backward(*ctx.window)(pixels(given), pixels(maps), filters, pixels(of_maps), of_filters)
        return None, of_maps, of_filters
