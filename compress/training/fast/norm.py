"""BatchNorm and what follows it, in three passes over memory forwards and five backwards.

With `cheap = clamp(BatchNorm(weight × x))` and `gate = gate_weight × mean(x) + offset`, each part of the output is
`a × x + (b + g × gate) × cheap`. That covers a plain BatchNorm, with or without a ReLU, and the end of a Ghost block.
"""

from collections.abc import Sequence
from typing import Any

import halide as hl
import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from compress.training.fast.linking import Definition, empty_maps, kernel, pixels
from compress.training.fast.schedule import arrays, c, extent, image_sums, n, store, totals, x

Parts = tuple[tuple[float, float, float], ...]  # a, b and g for each part


@kernel
def _moments() -> Definition:
    (source,) = arrays(3)
    positions, images = extent(source, 1), extent(source, 2)
    each = hl.RDom([(0, positions)])
    pivot = source[c, positions // 2, 0]  # near the mean, or the variance would be a small difference of large sums
    away = source[c, each.x, n] - pivot
    sums = image_sums([away, away * away], c, each.x)
    first, second = (total / hl.f32(positions * images) for total in totals(sums, images))
    means = store([c, n], pivot + sums[0] / hl.f32(positions))
    return [source], [means, store([c], pivot + first), store([c], hl.max(second - first * first, 0))]


class _Terms:
    """What the forward and the backward kernel both take and work out."""

    def __init__(self, parts: Parts) -> None:
        tensors, numbers = arrays(3, 2, 1, 1, 1, 1, 1, 1), [hl.Param(hl.Float(32)) for _ in range(4)]
        self.arguments = [*tensors, *numbers]
        self.source, self.means, self.mean, variance, self.weight, self.gamma, beta, self.gate_weight = tensors
        offset, self.eps, self.low, self.high = numbers
        self.inverse = 1 / hl.sqrt(self.weight[c] * self.weight[c] * variance[c] + self.eps)
        self.scale = store([c], self.gamma[c] * self.weight[c] * self.inverse)
        self.shift = store([c], beta[c] - self.scale[c] * self.mean[c])
        gate = store([c, n], self.gate_weight[c] * self.means[c, n] + offset)
        # The slope of each part of the output in x and in cheap, and the slope of the latter in the gate.
        self.by_source, by_cheap, self.by_gate = ([hl.f32(k) for k in column] for column in zip(*parts, strict=True))
        self.by_cheap = [b + g * gate[c, n] for b, g in zip(by_cheap, self.by_gate, strict=True)]

    def normal(self, position: Any) -> hl.Expr:
        return self.scale[c] * self.source[c, position, n] + self.shift[c]

    def cheap(self, position: Any) -> hl.Expr:
        return hl.min(hl.max(self.normal(position), self.low), self.high)


@kernel
def _forward(parts: Parts) -> Definition:
    terms, part = _Terms(parts), hl.Var("part")
    slopes = zip(terms.by_source, terms.by_cheap, strict=True)
    output = store([c, part, x, n], hl.mux(part, [a * terms.source[c, x, n] + b * terms.cheap(x) for a, b in slopes]))
    return terms.arguments, [output.bound(part, 0, len(parts)).unroll(part).parallel(n)]


@kernel
def _backward(parts: Parts) -> Definition:
    """Writes the gradients of x, weight, gamma, beta and gate_weight."""
    terms, (given,) = _Terms(parts), arrays(4)
    positions, images = extent(terms.source, 1), extent(terms.source, 2)
    each, count = hl.RDom([(0, positions)]), hl.f32(positions * images)

    def through(slopes: Sequence[hl.Expr], position: Any) -> hl.Expr:
        return sum((given[c, part, position, n] * slope for part, slope in enumerate(slopes)), hl.f32(0))

    def of_normal(position: Any) -> hl.Expr:
        inside = (terms.normal(position) > terms.low) & (terms.normal(position) < terms.high)
        return hl.select(inside, through(terms.by_cheap, position), hl.f32(0))

    def centred(position: Any) -> hl.Expr:
        return terms.source[c, position, n] - terms.mean[c]

    at = each.x
    summands = of_normal(at), of_normal(at) * centred(at), through(terms.by_gate, at) * terms.cheap(at)
    plain, weighted, of_gate = image_sums(summands, c, at)
    of_beta, of_scale, of_gate_weight = totals([plain, weighted, of_gate * terms.means[c, n]], images)
    scale, spread = terms.scale[c], terms.weight[c] * terms.inverse
    via_means = store([c, n], of_gate * terms.gate_weight[c] / hl.f32(positions) - scale * of_beta / count)
    via_variance = store([c], -of_scale * scale * spread * spread / count)
    direct = through(terms.by_source, x) + scale * of_normal(x)
    of_source = store([c, x, n], direct + via_means[c, n] + via_variance[c] * centred(x)).parallel(n)
    of_weight = of_scale * terms.gamma[c] * terms.eps * terms.inverse * terms.inverse * terms.inverse
    vectors = [store([c], value) for value in (of_weight, of_scale * spread, of_beta, of_gate_weight)]
    return [given, *terms.arguments], [of_source, *vectors]


def _rows(maps: Tensor, *parts: int) -> Tensor:
    return pixels(maps).view(maps.shape[0], maps.shape[2] * maps.shape[3], *parts, -1)


def moments(maps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each image's channel means, and the batch's means and variances. `Norm` accounts for their gradients."""
    found = maps.new_empty(maps.shape[:2]), maps.new_empty(maps.shape[1]), maps.new_empty(maps.shape[1])
    _moments()(_rows(maps.detach()), *found)
    return found


class Norm(Function):
    """`numbers` are offset, eps and the clamp's ends; `vectors` the moments, weight, gamma, beta and gate_weight."""

    @staticmethod
    def forward(ctx: Any, parts: Parts, numbers: tuple[float, ...], maps: Tensor, *vectors: Tensor) -> Tensor:
        ctx.save_for_backward(maps, *vectors)
        ctx.parts, ctx.numbers = parts, numbers
        output = empty_maps(maps.shape[0], len(parts) * maps.shape[1], *maps.shape[2:])
        _forward(parts)(_rows(maps), *vectors, *numbers, _rows(output, len(parts)))
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, given: Tensor) -> tuple[Tensor | None, ...]:
        maps, *vectors = ctx.saved_tensors
        of_maps, of_vectors = empty_maps(*maps.shape), [torch.empty_like(vector) for vector in vectors[3:]]
        inputs = _rows(given, len(ctx.parts)), _rows(maps), *vectors, *ctx.numbers
        _backward(ctx.parts)(*inputs, _rows(of_maps), *of_vectors)
        return None, None, of_maps, None, None, None, *of_vectors
