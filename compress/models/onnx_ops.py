"""ONNX operators without weights, as the plain PyTorch calls that a person would have written.

An operator's function takes the node's inputs in order, and its attributes by name. Where an attribute became an input
in a later opset, one parameter takes either. A function raises for a use that it cannot express, and ONNX Runtime then
runs that node.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from onnx import TensorProto
from torch import Tensor

Ints = Sequence[int]
ALL = 1 << 30
DTYPES = {
    TensorProto.FLOAT: torch.float32,
    TensorProto.DOUBLE: torch.float64,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
    TensorProto.BOOL: torch.bool,
}


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    tensors: int = ALL  # so many inputs come as tensors. The rest are settings, such as a shape, and come as lists


OPERATORS: dict[str, Operator] = {}


def operator(name: str, tensors: int = ALL) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        OPERATORS[name] = Operator(function, tensors)
        return function

    return register


def require(condition: object) -> None:
    if not condition:
        raise NotImplementedError


def sides(x: Tensor) -> list[int]:
    """Plain numbers, even while TorchScript traces."""
    return [int(side) for side in x.shape]


PLAIN: dict[str, Callable[..., Any]] = {
    "Abs": torch.abs,
    "Add": torch.add,
    "And": torch.logical_and,
    "Ceil": torch.ceil,
    "Cos": torch.cos,
    "Div": lambda a, b: torch.div(a, b) if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc"),
    "Equal": torch.eq,
    "Erf": torch.erf,
    "Exp": torch.exp,
    "Floor": torch.floor,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Log": torch.log,
    "MatMul": torch.matmul,
    "Max": lambda *xs: functools.reduce(torch.maximum, xs),
    "Min": lambda *xs: functools.reduce(torch.minimum, xs),
    "Mul": torch.mul,
    "Neg": torch.neg,
    "Not": torch.logical_not,
    "Or": torch.logical_or,
    "Pow": torch.pow,
    "Reciprocal": torch.reciprocal,
    "Round": torch.round,
    "Sign": torch.sign,
    "Sin": torch.sin,
    "Softsign": F.softsign,
    "Sqrt": torch.sqrt,
    "Sub": torch.sub,
    "Sum": lambda *xs: functools.reduce(torch.add, xs),
    "Where": torch.where,
    "Cast": lambda x, to, saturate=1: x.to(DTYPES[to]),
    "Concat": lambda *xs, axis: torch.cat(xs, axis),
    "Einsum": lambda *xs, equation: torch.einsum(equation, *xs),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (x * alpha + beta).clamp(0, 1),
    "LogSoftmax": lambda x, axis=-1: F.log_softmax(x, axis),
    "Softmax": lambda x, axis=-1: F.softmax(x, axis),
    "Transpose": lambda x, perm=None: x.permute(*(perm or reversed(range(x.ndim)))),
    "GlobalAveragePool": lambda x: F.adaptive_avg_pool2d(x, 1) if x.ndim == 4 else x.mean(-1, keepdim=True),
    "GlobalMaxPool": lambda x: F.adaptive_max_pool2d(x, 1) if x.ndim == 4 else x.amax(-1, keepdim=True),
}
OPERATORS.update({name: Operator(function) for name, function in PLAIN.items()})


@operator("Identity", tensors=1)
@operator("Dropout", tensors=1)
def _identity(x: Tensor, ratio: float = 0.5, training_mode: bool = False, seed: int = 0) -> Tensor:
    require(not training_mode)
    return x


@operator("Clip", tensors=1)
def _clip(x: Tensor, min: float | None = None, max: float | None = None) -> Tensor:
    return x if min is max is None else x.clamp(min, max)


def _reduce(
    function: Callable[..., Tensor], x: Tensor, axes: Ints = (), keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Tensor:
    require(axes or not noop_with_empty_axes)
    return function(x, dim=tuple(axes or range(x.ndim)), keepdim=bool(keepdims))


def _l2(x: Tensor, dim: Ints, keepdim: bool) -> Tensor:
    return x.square().sum(tuple(dim), keepdim).sqrt()


REDUCTIONS: dict[str, Any] = {"Mean": torch.mean, "Sum": torch.sum, "Max": torch.amax, "Min": torch.amin, "L2": _l2}
OPERATORS.update({f"Reduce{name}": Operator(functools.partial(_reduce, how), 1) for name, how in REDUCTIONS.items()})


@operator("Reshape", tensors=1)
def _reshape(x: Tensor, shape: Ints, allowzero: int = 0) -> Tensor:
    """Leaves the batch and the channels open where it can, so that other batches and pruned layers pass through."""
    own = sides(x)
    shape = [own[axis] if side == 0 and not allowzero else side for axis, side in enumerate(shape)]
    if -1 in shape and own and shape[0] == -1 and math.prod(shape[1:]) == math.prod(own[1:]):
        shape[0] = own[0]
    if not (own and shape and shape[0] == own[0]):
        return x.reshape(shape)
    if len(shape) == 2 and x.ndim > 1:
        return x.flatten(1)
    if min(x.ndim, len(shape)) >= 4 and shape[-2:] == own[-2:] and -1 not in shape:
        shape[-3] = -1
    return x.reshape(x.shape[0], *shape[1:])


@operator("Flatten")
def _flatten(x: Tensor, axis: int = 1) -> Tensor:
    return x.flatten(1) if axis == 1 and x.ndim > 1 else x.reshape(-1, math.prod(sides(x)[axis:]))


@operator("Squeeze", tensors=1)
def _squeeze(x: Tensor, axes: Ints | None = None) -> Tensor:
    if axes is None:
        return x.squeeze()
    for axis in sorted((axis % x.ndim for axis in axes), reverse=True):
        x = x.squeeze(axis)
    return x


@operator("Unsqueeze", tensors=1)
def _unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    rank = x.ndim + len(axes)
    for axis in sorted(axis % rank for axis in axes):
        x = x.unsqueeze(axis)
    return x


@operator("Expand", tensors=1)
def _expand(x: Tensor, shape: Ints) -> Tensor:
    own = sides(x)
    whole = torch.broadcast_shapes(own, shape)
    added = len(whole) - len(own)
    kept = [-1 if side == before else side for side, before in zip(whole[added:], own, strict=True)]
    return x.expand(*whole[:added], *kept)


@operator("Tile", tensors=1)
def _tile(x: Tensor, repeats: Ints) -> Tensor:
    return x.repeat(*repeats)


@operator("Slice", tensors=1)
def _slice(x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None) -> Tensor:
    key = [slice(None)] * x.ndim
    for place, axis in enumerate(axes or range(len(starts))):
        side = sides(x)[axis]
        picked = range(side)[starts[place] : ends[place] : steps[place] if steps else 1]
        if picked.step < 0:
            x, picked = x.flip(axis), range(side - 1 - picked.start, side - 1 - picked.stop, -picked.step)
        if picked != range(side):
            key[axis] = slice(picked.start, picked.stop, picked.step)
    return x[tuple(key)]


@operator("Split", tensors=1)
def _split(x: Tensor, split: Ints | None = None, axis: int = 0, num_outputs: int = 0) -> Sequence[Tensor]:
    if split is not None and len(set(split)) > 1:
        return x.split(list(split), axis)
    return x.chunk(len(split) if split else num_outputs, axis)


@operator("Gather", tensors=1)
def _gather(x: Tensor, indices: Any, axis: int = 0) -> Tensor:
    if isinstance(indices, int):
        return x.select(axis, indices)
    index = torch.tensor(indices, dtype=torch.int64, device=x.device) % sides(x)[axis]
    picked = x.index_select(axis, index.flatten())
    return picked if index.ndim == 1 else picked.unflatten(axis, sides(index))


@operator("ScatterND")
def _scatter(x: Tensor, indices: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    """An assignment to a slice, as a choice between the old elements and the new."""
    require(reduction == "none")
    count = math.prod(sides(x))
    origins = torch.arange(count, device=x.device).view(sides(x))
    new = torch.arange(count, count + math.prod(sides(updates)), device=x.device)
    origins[indices.unbind(-1)] = new.view(sides(updates))
    return torch.cat([x.flatten(), updates.flatten()]).index_select(0, origins.flatten()).view(sides(x))


@operator("DepthToSpace")
def _depth_to_space(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":  # the depth is the outer part of a channel's number; PyTorch has it as the inner part
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, blocksize)


@operator("SpaceToDepth")
def _space_to_depth(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    x = F.pixel_unshuffle(x, blocksize)
    return x.unflatten(1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2) if mode == "DCR" else x


@operator("Pad", tensors=1)
def pad(x: Tensor, pads: Ints, value: Any = None, axes: Ints | None = None, mode: str = "constant") -> Tensor:
    """ONNX lists the starts of all axes and then their ends. PyTorch lists pairs, from the last axis backwards."""
    count = len(pads) // 2
    pairs = [(0, 0)] * x.ndim
    for place, axis in enumerate(axes or range(count)):
        pairs[axis] = pads[place], pads[count + place]
    if not any(pads):
        return x
    first = 2 if x.ndim > 2 and pairs[:2] == [(0, 0)] * 2 else 0
    amounts = [amount for pair in reversed(pairs[first:]) for amount in pair]
    if mode == "constant":
        return F.pad(x, amounts, value=value[0] if isinstance(value, list) else value)
    return F.pad(x, amounts, {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}[mode])


@operator("PadSame")
def _pad_same(x: Tensor, kernel_shape: Ints, strides: Ints, dilations: Ints, auto_pad: str, value: float = 0) -> Tensor:
    """Not one of ONNX's own: the padding that a window's `auto_pad` asks for, which depends on the size."""
    totals = []
    for side, kernel, stride, dilation in zip(sides(x)[2:], kernel_shape, strides, dilations, strict=True):
        covered = (math.ceil(side / stride) - 1) * stride + (kernel - 1) * dilation + 1
        totals.append(max(0, covered - side))
    smaller, larger = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return pad(x, smaller + larger if auto_pad == "SAME_UPPER" else larger + smaller, value, range(2, x.ndim))


def _padded_for_pooling(
    x: Tensor, kernel: Ints, strides: Ints, dilations: Ints, pads: Ints, auto_pad: str, value: float
) -> tuple[Tensor, Ints]:
    """The map, padded as far as PyTorch's pooling cannot do that, and the padding that is left to the pooling."""
    require(x.ndim == 4)
    if auto_pad.startswith("SAME"):
        return _pad_same(x, kernel, strides, dilations, auto_pad, value), (0, 0)
    if pads[:2] == pads[2:] and all(2 * amount <= side for amount, side in zip(pads[:2], kernel, strict=True)):
        return x, pads[:2]
    return pad(x, pads, value, (2, 3)), (0, 0)


@operator("MaxPool")
def _max_pool(
    x: Tensor,
    kernel_shape: Ints,
    strides: Ints = (1, 1),
    pads: Ints = (0, 0, 0, 0),
    dilations: Ints = (1, 1),
    ceil_mode: int = 0,
    auto_pad: str = "NOTSET",
    storage_order: int = 0,
) -> Tensor:
    x, padding = _padded_for_pooling(x, kernel_shape, strides, dilations, pads, auto_pad, -math.inf)
    return F.max_pool2d(x, list(kernel_shape), list(strides), list(padding), list(dilations), bool(ceil_mode))


@operator("AveragePool")
def _average_pool(
    x: Tensor,
    kernel_shape: Ints,
    strides: Ints = (1, 1),
    pads: Ints = (0, 0, 0, 0),
    dilations: Ints = (1, 1),
    ceil_mode: int = 0,
    auto_pad: str = "NOTSET",
    count_include_pad: int = 0,
) -> Tensor:
    padded, padding = _padded_for_pooling(x, kernel_shape, strides, dilations, pads, auto_pad, 0)
    require(max(dilations) == 1 and (padded is x or count_include_pad))
    return F.avg_pool2d(
        padded, list(kernel_shape), list(strides), list(padding), bool(ceil_mode), count_include_pad > 0
    )


def _nearest_mode(coordinates: str, rounding: str, factors: Sequence[float]) -> str:
    if (coordinates, rounding) == ("asymmetric", "floor"):
        return "nearest"
    whole = all(factor % 1 == 0 for factor in factors)  # then no sample falls halfway between two pixels
    require(coordinates in ("half_pixel", "pytorch_half_pixel") and rounding.startswith("round"))
    require(whole or rounding == "round_prefer_ceil")
    return "nearest" if whole else "nearest-exact"


@operator("Resize", tensors=1)
def _resize(
    x: Tensor,
    roi: Any = None,
    scales: Sequence[float] | None = None,
    sizes: Ints | None = None,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    antialias: int = 0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    axes: Ints = (0, 1, 2, 3),
) -> Tensor:
    require(x.ndim == 4 and [axis % 4 for axis in axes[-2:]] == [2, 3] and keep_aspect_ratio_policy == "stretch")
    require(not antialias and not exclude_outside and (mode != "cubic" or cubic_coeff_a == -0.75))
    if sizes:
        factors = [new / old for new, old in zip(sizes[-2:], sides(x)[2:], strict=True)]
        target: dict[str, Any] = {"size": tuple(sizes[-2:])}
    else:
        assert scales is not None
        require(all(scale == 1 for scale in scales[:-2]))
        factors = list(scales[-2:])
        target = {"scale_factor": tuple(factors)}
    if mode == "nearest":
        return F.interpolate(x, **target, mode=_nearest_mode(coordinate_transformation_mode, nearest_mode, factors))
    aligned = {"half_pixel": False, "pytorch_half_pixel": False, "align_corners": True}[coordinate_transformation_mode]
    return F.interpolate(x, **target, mode=f"bi{mode}", align_corners=aligned)


@operator("Upsample", tensors=1)
def _upsample(x: Tensor, scales: Sequence[float], mode: str = "nearest") -> Tensor:
    """Resize, as it was before opset 10."""
    return _resize(x, scales=scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
