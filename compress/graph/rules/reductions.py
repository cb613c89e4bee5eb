"""Sums, means and extremes over axes, and the softmax."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from compress.graph.ops import Op
from compress.graph.rules.base import RULES


def reduce(function: str, input: Op, dim: Any = None, keepdim: bool = False) -> Op | None:
    rank = len(input.shape)
    dims = range(rank) if dim is None else dim if isinstance(dim, Sequence) else [dim]
    axes = tuple(sorted({axis % rank for axis in dims}))
    if function == "mean" and (rank, axes, input.axis) == (4, (2, 3), 1):
        return Op("mean", [input])
    dropped_before = 0 if keepdim else sum(axis < input.axis for axis in axes)
    return Op("reduce", [input], {"function": function, "axes": axes}, axis=max(1, input.axis - dropped_before))


def _extreme(function: str, input: Op, dim: Any = None, keepdim: bool = False) -> Op | list[Op] | None:
    """max() and min() compare with a second tensor, or reduce. Along an axis, they give indices too."""
    if not isinstance(dim, int | None):
        return RULES[f"{function}imum"](input, dim)
    values = reduce(function, input, dim, keepdim)
    indices = Op("unknown", [input], {"function": f"arg{function}"})
    return values and (values if dim is None else [values, indices])


def _softmax(function: str, input: Op, dim: int | None = None, _stacklevel: int = 3, dtype: Any = None) -> Op | None:
    if dim is None:  # PyTorch's own choice
        dim = 0 if len(input.shape) in (1, 3) else 1
    attrs = {"function": function, "axis": dim % len(input.shape)}
    return Op("softmax", [input], attrs, axis=input.axis) if dtype is None else None


RULES.update({name: partial(reduce, name.removeprefix("a")) for name in ("mean", "sum", "amax", "amin")})
RULES.update({name: partial(_extreme, name) for name in ("max", "min")})
RULES.update({name: partial(_softmax, name) for name in ("softmax", "log_softmax")})
