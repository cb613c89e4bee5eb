"""Activations and arithmetic."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from compress.graph.ops import Op
from compress.graph.rules.base import RULES, are_constant, constant, rule

ACTIVATIONS = ("relu", "relu6", "silu", "hardswish", "hardsigmoid", "sigmoid", "tanh")
PLAIN_FUNCTIONS = ("mish", "selu", "softsign", "log_sigmoid", "exp", "log", "sqrt", "rsqrt", "abs", "erf", "sin", "cos")
ARITHMETIC = {
    "add": ("add", "iadd", "radd"),
    "mul": ("mul", "imul", "rmul", "multiply"),
    "sub": ("sub", "isub", "subtract"),
    "div": ("div", "idiv", "truediv", "itruediv", "divide", "true_divide"),
    "maximum": ("maximum",),
    "minimum": ("minimum",),
}


def _unary(input: Op, function: str, *arguments: Any) -> Op | None:
    if not all(isinstance(each, int | float | Tensor) and torch.as_tensor(each).numel() == 1 for each in arguments):
        return None
    return Op("unary", [input], {"function": function, "arguments": tuple(map(float, arguments))}, axis=input.axis)


def _activation(function: str, input: Op, inplace: bool = False) -> Op:
    return Op("act", [input], {"function": function}, axis=input.axis)


def _plain(function: str, input: Op, inplace: bool = False) -> Op | None:
    return _unary(input, function)


RULES.update({name: partial(_activation, name) for name in ACTIVATIONS})
RULES.update({name: partial(_plain, name) for name in PLAIN_FUNCTIONS})
RULES["leaky_relu"] = lambda input, negative_slope=0.01, inplace=False: _unary(input, "leaky_relu", negative_slope)
RULES["elu"] = lambda input, alpha=1.0, inplace=False: _unary(input, "elu", alpha)
RULES["celu"] = lambda input, alpha=1.0, inplace=False: _unary(input, "celu", alpha)
RULES["softplus"] = lambda input, beta=1.0, threshold=20.0: _unary(input, "softplus", beta, threshold)
RULES["pow"] = lambda input, exponent: _unary(input, "pow", exponent) if isinstance(input, Op) else None
RULES["square"] = lambda input: _unary(input, "pow", 2)
RULES["reciprocal"] = lambda input: _unary(input, "pow", -1)


@rule("gelu")
def _gelu(input: Op, approximate: str = "none") -> Op | None:
    return _activation("gelu", input) if approximate == "none" else _unary(input, "gelu_tanh")


@rule("clamp", "clip", "clamp_min")
def _clamp(input: Op, min: Any = None, max: Any = None) -> Op | None:
    clamp = _unary(input, "clamp", -math.inf if min is None else min, math.inf if max is None else max)
    name = clamp and {(0, 6): "relu6", (0, math.inf): "relu"}.get(clamp.attrs["arguments"])
    return _activation(name, input) if name else clamp


RULES["clamp_max"] = lambda input, max: _clamp(input, max=max)
RULES["hardtanh"] = lambda input, min_val=-1.0, max_val=1.0, inplace=False: _clamp(input, min_val, max_val)


@rule("prelu")
def _prelu(input: Op, weight: Tensor) -> Op | None:
    return Op("prelu", [input], {"weight": weight}) if are_constant(weight) else None


def _affine(function: str, x: Op, value: Tensor, value_first: bool) -> Op | None:
    """Arithmetic with a constant, if that is a number or runs along one axis of `x`."""
    sides = (1,) * (len(x.shape) - value.ndim) + tuple(value.shape)
    axes = [axis for axis, side in enumerate(sides) if side != 1]
    if len(axes) > 1 or torch.broadcast_shapes(sides, x.shape) != x.shape:
        return None
    values = value.flatten().float()
    ones, zeros = torch.ones_like(values), torch.zeros_like(values)
    match function, value_first:
        case "add", _:
            scale, shift = ones, values
        case "mul", _:
            scale, shift = values, zeros
        case "sub", False:
            scale, shift = ones, -values
        case "sub", True:
            scale, shift = -ones, values
        case "div", False:
            scale, shift = 1 / values, zeros
        case _:
            return None
    attrs = {"scale": scale, "shift": shift, "axis": axes[0] if axes else x.axis, "constant": value}
    return Op("affine", [x], attrs, axis=x.axis)


def _is_map_or_gate(small: Op, large: Op) -> bool:
    return small.shape in (large.shape, (*large.shape[:2], *[1] * len(large.shape[2:])))


def _arithmetic(function: str, input: Any, other: Any) -> Op | None:
    if are_constant(input) or are_constant(other):
        value_first = are_constant(input)
        x, value = (other, torch.as_tensor(input)) if value_first else (input, torch.as_tensor(other))
        if affine := _affine(function, x, value, value_first):
            return affine
        operands = [constant(value), x] if value_first else [x, constant(value)]
        return Op("binary", operands, {"function": function}, axis=x.axis + max(0, value.ndim - len(x.shape)))
    small, large = sorted((input, other), key=lambda op: (len(op.shape), math.prod(op.shape)))
    if function in ("add", "mul") and _is_map_or_gate(small, large):
        return Op(function, [input, other], axis=large.axis)
    return Op("binary", [input, other], {"function": function}, axis=large.axis)


RULES.update({name: partial(_arithmetic, function) for function, names in ARITHMETIC.items() for name in names})
RULES["rsub"] = lambda input, other: _arithmetic("sub", other, input)
RULES["rdiv"] = RULES["rtruediv"] = lambda input, other: _arithmetic("div", other, input)
RULES["neg"] = lambda input: _arithmetic("mul", input, -1)
