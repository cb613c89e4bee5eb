"""The loops that resize a frame, as Halide kernels. The C header works out their weights and calls them.

Pillow resizes along the rows and then along the columns, and rounds to bytes after each pass. A pass along the columns
is a weighted sum of whole rows, which suits vectors. So the pass along the rows is the same sum between two transposes.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import halide as hl

from compress.cache import cached
from compress.machine_code import symbol_for
from compress.runtimes.native.targets import Target

BLOCK = 16  # a transpose moves whole squares of this side
STRIP = 64  # the rows that `blend` reads and writes are whole multiples of this many bytes
WEIGHT_BITS = 22  # Pillow's fixed point: 8 bits are the pixel's, and 2 are for overshoot and sign

x, y, xi, yi = map(hl.Var, ("x", "y", "xi", "yi"))
Definition = tuple[hl.Func, list[Any]]  # the output and the arguments


class Kernel(NamedTuple):
    symbol: str
    code: bytes


def _from_zero(*buffers: Any) -> None:
    for buffer in buffers:
        for axis in range(buffer.dimensions()):
            buffer.dim(axis).set_min(0)


def _transpose(target: Target) -> Definition:
    """Zipping row r of a block with row r + 8, four times over, transposes it. Each zip is one instruction."""
    source, result, stages, half = hl.ImageParam(hl.UInt(8), 2), hl.Func(), [hl.Func()], BLOCK // 2
    stages[0][xi, yi, x, y] = source[x * BLOCK + xi, y * BLOCK + yi]  # x and y count blocks
    for _ in range(half.bit_length()):
        before, zipped, column = stages[-1], hl.Func(), xi / 2 + half * (yi % 2)
        zipped[xi, yi, x, y] = hl.select(xi % 2 == 0, before[column, yi / 2, x, y], before[column, yi / 2 + half, x, y])
        stages.append(zipped)
    result[x, y] = stages[-1][x % BLOCK, y % BLOCK, y / BLOCK, x / BLOCK]
    result.tile(x, y, xi, yi, BLOCK, BLOCK, hl.TailStrategy.RoundUp).vectorize(xi).unroll(yi)
    for stage in stages:
        stage.compute_at(result, x).bound(xi, 0, BLOCK).bound(yi, 0, BLOCK).vectorize(xi).unroll(yi)
    _from_zero(source, result.output_buffer())
    return result, [source]


def _blend(target: Target) -> Definition:
    """Row y of the result is the sum of the rows from first[y] on, times weights[y], rounded as Pillow rounds it."""
    source, first, weights = hl.ImageParam(hl.UInt(8), 2), hl.ImageParam(hl.Int(32), 1), hl.ImageParam(hl.Int(32), 2)
    tap, total, result = hl.RDom([(0, weights.width())]), hl.Func(), hl.Func()
    row = hl.unsafe_promise_clamped(first[y] + tap.x, 0, source.height() - 1)
    total[x, y] = hl.i32(1 << (WEIGHT_BITS - 1))
    total[x, y] += hl.i32(source[x, row]) * weights[tap.x, y]
    result[x, y] = hl.u8_sat(hl.i16(total[x, y] >> WEIGHT_BITS))
    width = min(STRIP, 4 * target.lanes)
    result.split(x, x, xi, width, hl.TailStrategy.RoundUp).vectorize(xi)
    total.compute_at(result, x).vectorize(x).update().reorder(x, tap.x).vectorize(x)
    _from_zero(source, first, weights, result.output_buffer())
    return result, [source, first, weights]


def _normalise(target: Target) -> Definition:
    source, result = hl.ImageParam(hl.UInt(8), 2), hl.Func()
    mean, deviation = hl.Param(hl.Float(32)), hl.Param(hl.Float(32))
    result[x, y] = hl.strict_float((hl.f32(source[x, y]) - mean) / deviation)  # rounded as in training
    result.vectorize(x, target.lanes, hl.TailStrategy.GuardWithIf)
    _from_zero(source, result.output_buffer())
    return result, [source, mean, deviation]


def _emit(define: Callable[[Target], Definition], target: Target, symbol: str, path: str) -> None:
    result, arguments = define(target)
    bare = hl.Target(f"{target.halide}-no_asserts-no_bounds_query-no_runtime")  # the header checks each frame
    result.compile_to_object(path, arguments, symbol, bare)


def frame_kernels(target: Target) -> dict[str, Kernel]:
    kernels = {}
    for name, define in {"transpose": _transpose, "blend": _blend, "normalise": _normalise}.items():
        symbol = symbol_for(__file__, name, target.halide)
        kernels[name] = Kernel(symbol, cached("kernels", symbol, partial(_emit, define, target, symbol)))
    return kernels
