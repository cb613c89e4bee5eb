"""Operators that work on each element alone. They are inlined into the loop that writes or reads their tensor."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import halide as hl
import numpy as np

from compress.runtimes.native.node import Constants, Node, Role
from compress.runtimes.native.pipeline import Layout, Pipeline, c, halide_type, x, y

f32 = hl.f32
SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805
# The minimax polynomial for 2ˣ from -½ to ½, highest power first. Its relative error is under 10⁻⁷.
EXP2_COEFFICIENTS = (0.00132694764, 0.00967192591, 0.055507631, 0.240222312, 0.693146905, 1.0)
ROUNDER = 1.5 * 2**23  # adding it rounds a float to an integer, which is left in the low bits
LARGEST = float(np.finfo(np.float32).max)  # stands for infinity, which Halide assumes away


def _exp2(v: hl.Expr) -> hl.Expr:
    """A polynomial for the fraction, with the whole part added straight to the exponent's bits."""
    v = hl.clamp(v, -120, 127)
    bits = hl.reinterpret(hl.Int(32), v + f32(ROUNDER))  # Halide's round() takes AVX-512 vectors half at a time
    fraction = v - f32(bits - int(np.float32(ROUNDER).view(np.int32)))
    power = reduce(lambda higher, coefficient: higher * fraction + coefficient, map(f32, EXP2_COEFFICIENTS))
    return hl.reinterpret(hl.Float(32), hl.reinterpret(hl.UInt(32), power) + (hl.u32(bits) << 23))


def _exp(v: hl.Expr) -> hl.Expr:
    return _exp2(v * f32(math.log2(math.e)))


def _sigmoid(v: hl.Expr, times: hl.Expr | int = 1) -> hl.Expr:
    return times / (1 + _exp2(v * f32(-math.log2(math.e))))


def _rough_sigmoid(v: hl.Expr) -> hl.Expr:
    """In half of the instructions, and close enough to keep SiLU within 0.002. It meets 0 and 1 at ±9."""
    t = hl.clamp(v, -9, 9)
    square = t * t
    numerator, denominator = (
        f32(789.43716) + f32(14.327926) * square,
        f32(3184.009) + (f32(313.02441) + square) * square,
    )
    return f32(0.5) + t * numerator / denominator


def _tanh(v: hl.Expr) -> hl.Expr:
    """Near 0, the difference would lose the digits that the series keeps."""
    return hl.select(
        hl.abs(v) < f32(0.1), v * (1 - v * v * (f32(1 / 3) - v * v * f32(2 / 15))), 2 * _sigmoid(2 * v) - 1
    )


def _softplus(v: hl.Expr) -> hl.Expr:
    return hl.max(v, 0) + hl.log(1 + _exp(-hl.abs(v)))


def _elu(v: hl.Expr, alpha: float) -> hl.Expr:
    return hl.select(v > 0, v, f32(alpha) * (hl.exp(hl.min(v, 0)) - 1))


def _mish(v: hl.Expr) -> hl.Expr:
    """tanh(log(1 + e)) is n / (n + 2), where n = e (e + 2)."""
    e = _exp(hl.min(v, 20))
    return v * (e * (e + 2)) / (e * (e + 2) + 2)


def _power(v: hl.Expr, exponent: float) -> hl.Expr:
    base, count = (v, exponent) if exponent % 1 == 0 else (hl.sqrt(v), 2 * exponent)
    if count % 1 or not 0 < abs(count) <= 8:
        return hl.pow(v, f32(exponent))
    product = math.prod([base] * int(abs(count) - 1), start=base)
    return product if count > 0 else 1 / product


def to_level(value: hl.Expr, lowest: int, highest: int, offset: int, dtype: np.dtype) -> hl.Expr:
    return hl.cast(halide_type(dtype), hl.i32(hl.min(hl.max(value, lowest), highest)) - offset)


UNARY: dict[str, Callable[..., hl.Expr]] = {
    "relu": lambda v: hl.max(v, 0),
    "relu6": lambda v: hl.clamp(v, 0, 6),
    "clamp": lambda v, low, high: hl.min(hl.max(v, f32(max(low, -LARGEST))), f32(min(high, LARGEST))),
    "leaky_relu": lambda v, slope: hl.select(v > 0, v, v * f32(slope)),
    "sigmoid": _sigmoid,
    "silu": lambda v: _sigmoid(v, times=v),
    "rough_sigmoid": _rough_sigmoid,
    "rough_silu": lambda v: v * _rough_sigmoid(v),
    "tanh": _tanh,
    "gelu": lambda v: v * (1 + hl.erf(v * f32(0.5**0.5))) / 2,
    "gelu_tanh": lambda v: v * _sigmoid(f32(2 * (2 / math.pi) ** 0.5) * (v + f32(0.044715) * v * v * v)),
    "hardsigmoid": lambda v: hl.clamp(v / 6 + 0.5, 0, 1),
    "hardswish": lambda v: v * hl.clamp(v / 6 + 0.5, 0, 1),
    "elu": _elu,
    "celu": lambda v, alpha: f32(alpha) * _elu(v / f32(alpha), 1),
    "selu": lambda v: f32(SELU_SCALE) * _elu(v, SELU_ALPHA),
    "softplus": lambda v, beta, limit: hl.select(v * f32(beta) > f32(limit), v, _softplus(v * f32(beta)) / f32(beta)),
    "log_sigmoid": lambda v: -_softplus(-v),
    "softsign": lambda v: v / (1 + hl.abs(v)),
    "mish": _mish,
    "pow": _power,
    "rsqrt": lambda v: _power(v, -0.5),
    "exp": _exp,
    **{name: getattr(hl, name) for name in ("log", "sqrt", "abs", "erf", "sin", "cos")},
}
PIECEWISE_LINEAR = {"relu", "relu6", "clamp", "leaky_relu", "hardsigmoid", "hardswish", "abs"}
BINARY: dict[str, Callable[[hl.Expr, hl.Expr], hl.Expr]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "maximum": hl.max,
    "minimum": hl.min,
}


@dataclass(eq=False, kw_only=True, repr=False)
class Unary(Node):
    function: str
    arguments: tuple[float, ...] = ()

    role = Role.ELEMENTWISE

    @property
    def kind(self) -> str:
        return self.function

    def settings(self, layout: Layout) -> object:
        return self.arguments

    def define(self, pipeline: Pipeline, *values: hl.Expr) -> hl.Expr:
        return UNARY[self.function](*values, *self.arguments)


@dataclass(eq=False, kw_only=True, repr=False)
class Binary(Node):
    """Either input may have just one pixel, which then stands for all."""

    function: str

    role = Role.ELEMENTWISE

    @property
    def kind(self) -> str:
        return self.function

    def define(self, pipeline: Pipeline, *values: hl.Expr) -> hl.Expr:
        return BINARY[self.function](*values)


@dataclass(eq=False, kw_only=True, repr=False)
class Affine(Node):
    scale: np.ndarray
    shift: np.ndarray

    role = Role.ELEMENTWISE

    def absorb_affine(self, scale: np.ndarray, shift: np.ndarray) -> bool:
        self.scale, self.shift = self.scale * scale, self.shift * scale + shift
        return True

    def constants(self, layout: Layout) -> Constants:
        return {"scale": layout.per_channel(self.scale), "shift": layout.per_channel(self.shift)}

    def define(self, pipeline: Pipeline, *values: hl.Expr) -> hl.Expr:
        return values[0] * pipeline.constants[self, "scale"][c] + pipeline.constants[self, "shift"][c]


@dataclass(eq=False, kw_only=True, repr=False)
class Constant(Node):
    values: np.ndarray  # pixels × channels. Either side is 1 if the values are the same along it.

    role = Role.ELEMENTWISE

    def constants(self, layout: Layout) -> Constants:
        values = self.values if self.values.shape[1] == 1 else layout.per_channel(self.values.T).T
        return {"values": values.reshape(*(layout.size(self) if len(values) > 1 else (1, 1)), -1)}

    def define(self, pipeline: Pipeline, *values: hl.Expr) -> hl.Expr:
        pixels, channels = self.values.shape
        return pipeline.constants[self, "values"][c if channels > 1 else 0, *((x, y) if pixels > 1 else (0, 0))]


@dataclass(eq=False, kw_only=True, repr=False)
class HighHalf(Node):
    """From integer sums to 16 bits: each is limited to `highest`, and shifted up until that nearly fills 32."""

    highest: np.ndarray
    shift: np.ndarray
    rectifies: bool  # whether the lower limit is 0, rather than −`highest`

    role = Role.ELEMENTWISE

    def settings(self, layout: Layout) -> object:
        return self.rectifies

    def constants(self, layout: Layout) -> Constants:
        return {"highest": layout.per_channel(self.highest), "shift": layout.per_channel(self.shift)}

    def define(self, pipeline: Pipeline, *values: hl.Expr) -> hl.Expr:
        highest, shift = (pipeline.constants[self, name][c] for name in ("highest", "shift"))
        limited = hl.min(hl.max(values[0], 0 if self.rectifies else -highest), highest)
        return hl.i16(hl.u32(limited) << shift >> 16)


@dataclass(eq=False, kw_only=True, repr=False)
class ShiftedDown(HighHalf):
    """For sums with bits to spare: each is shifted down first, so that `highest` limits twice as many in a vector."""

    def define(self, pipeline: Pipeline, *values: hl.Expr) -> hl.Expr:
        highest, shift = (pipeline.constants[self, name][c] for name in ("highest", "shift"))
        return hl.clamp(hl.i16_sat(values[0] >> shift), hl.i16(0) if self.rectifies else -highest, highest)


@dataclass(eq=False, kw_only=True, repr=False)
class Quantise(Node):
    """To integers. Its input is in levels already, plus a half, so that the cast's truncation rounds."""

    lowest: int = 0
    highest: int = 255
    offset: int = 0  # taken from a level to store it

    role = Role.ELEMENTWISE

    def settings(self, layout: Layout) -> object:
        return self.lowest, self.highest, self.offset

    def define(self, pipeline: Pipeline, *values: hl.Expr) -> hl.Expr:
        return to_level(values[0], self.lowest, self.highest, self.offset, self.dtype)
