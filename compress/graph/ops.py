"""A small vocabulary of operators, and the PyTorch functions that each one stands for.

A rule has the signature of its function. It gets an `Op` for each tensor that depends on the input, and returns the
operator, or None for a use that the vocabulary cannot express.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from compress.blocks.layers import ACTIVATIONS


@dataclass(eq=False)
class Op:
    """Kinds: input, conv, linear, norm, act, affine, add, mul, concat, select, pool, mean, upsample, pad, flatten,
    reshape and unknown. `reshape` only adds or drops sides of 1, and `select` picks channels by `attrs["index"]`."""

    kind: str
    inputs: list["Op"]
    attrs: dict[str, Any] = field(default_factory=dict)
    shape: tuple[int, ...] = ()
    layer: str = ""  # the innermost module that was running
    module: nn.Module | None = None
    users: list["Op"] = field(default_factory=list)
    value: Tensor | None = None  # what it gave out, if the trace was asked to keep that

    def __repr__(self) -> str:
        return f"{self.attrs.get('function', self.kind)} in '{self.layer or 'forward'}'"

    @property
    def channels(self) -> int:
        return self.shape[1] if len(self.shape) > 1 else 1

    @property
    def depthwise(self) -> bool:
        return self.kind == "conv" and self.attrs["groups"] == self.inputs[0].channels > 1

    @property
    def macs(self) -> int:
        """For one image."""
        return math.prod(self.shape[1:]) * self.attrs["weight"][0].numel() if self.kind in ("conv", "linear") else 0


Rule = Callable[..., Op | list[Op] | None]
RULES: dict[str, Rule] = {}


def rule(*functions: str) -> Callable[[Rule], Rule]:
    def register(handler: Rule) -> Rule:
        RULES.update(dict.fromkeys(functions, handler))
        return handler

    return register


def _pair(value: int | Sequence[int]) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


@rule("conv2d")
def _conv(
    input: Op, weight: Tensor, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Op | None:
    if not isinstance(weight, Tensor) or isinstance(bias, Op) or len(input.shape) != 4:
        return None
    if isinstance(padding, str):  # for an even kernel, "same" puts the odd pixel after
        spans = [step * (side - 1) for step, side in zip(_pair(dilation), weight.shape[2:], strict=True)]
        padding = [span // 2 if padding == "same" else 0 for span in spans]
    window = {"stride": _pair(stride), "padding": _pair(padding), "dilation": _pair(dilation)}
    return Op("conv", [input], {"weight": weight, "bias": bias, "groups": groups, **window})


@rule("linear")
def _linear(input: Op, weight: Tensor, bias: Any = None) -> Op | None:
    plain = isinstance(weight, Tensor) and not isinstance(bias, Op) and len(input.shape) == 2
    return Op("linear", [input], {"weight": weight, "bias": bias, "groups": 1}) if plain else None


@rule("batch_norm")
def _norm(
    input: Op,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Op | None:
    if training:
        return None
    scale = (1 if weight is None else weight) / (running_var + eps).sqrt()
    return Op("norm", [input], {"scale": scale, "shift": (0 if bias is None else bias) - running_mean * scale})


def _activation(name: str) -> Rule:
    def handler(input: Op, inplace: bool = False, approximate: str = "none") -> Op | None:
        return Op("act", [input], {"function": name}) if approximate == "none" else None

    return handler


RULES.update({name: _activation(name) for name in ACTIVATIONS})


@rule("hardtanh", "clamp")
def _relu6(input: Op, min_val: Any = -1.0, max_val: Any = 1.0, inplace: bool = False) -> Op | None:
    return Op("act", [input], {"function": "relu6"}) if (min_val, max_val) == (0, 6) else None


def _arithmetic(kind: str, a: Any, b: Any) -> Op | None:
    if isinstance(a, Op) and isinstance(b, Op):
        small, large = sorted((a.shape, b.shape), key=math.prod)
        return Op(kind, [a, b]) if small in (large, (*large[:2], *[1] * len(large[2:]))) else None
    x, constant = (a, torch.as_tensor(b)) if isinstance(a, Op) else (b, torch.as_tensor(a))
    shape = (1,) * (len(x.shape) - constant.ndim) + tuple(constant.shape)
    if len(shape) != len(x.shape) or constant.numel() not in (1, x.channels) or shape[1:2] != (constant.numel(),):
        return None
    values = constant.flatten().float()
    scale, shift = (values, torch.zeros_like(values)) if kind == "mul" else (torch.ones_like(values), values)
    return Op("affine", [x], {"scale": scale, "shift": shift})


RULES["add"] = RULES["iadd"] = RULES["radd"] = lambda a, b: _arithmetic("add", a, b)
RULES["mul"] = RULES["imul"] = RULES["rmul"] = lambda a, b: _arithmetic("mul", a, b)
RULES["sub"] = lambda a, b: None if isinstance(b, Op) else _arithmetic("add", a, -b)
RULES["div"] = RULES["truediv"] = lambda a, b: None if isinstance(b, Op) else _arithmetic("mul", a, 1 / b)


@rule("cat", "concat")
def _concat(tensors: Sequence[Op], dim: int = 0) -> Op | None:
    plain = all(isinstance(x, Op) for x in tensors) and dim % len(tensors[0].shape) == 1
    return Op("concat", list(tensors)) if plain else None


def _select(input: Op, index: Sequence[int], parts: int | None = None) -> Op:
    """With `parts`, the pattern is worked out from the width: it holds as long as that many parts stay equal."""
    return Op("select", [input], {"index": list(index), "parts": parts})


@rule("chunk")
def _chunk(input: Op, chunks: int, dim: int = 0) -> list[Op] | None:
    parts = None if input.channels % chunks else chunks
    pieces = torch.arange(input.channels).chunk(chunks)
    return [_select(input, piece.tolist(), parts) for piece in pieces] if dim == 1 else None


@rule("split")
def _split(input: Op, split_size: Any, dim: int = 0) -> list[Op] | None:
    if dim != 1:
        return None
    return [_select(input, piece.tolist()) for piece in torch.arange(input.channels).split(split_size)]


@rule("index_select")
def _index_select(input: Op, dim: int, index: Tensor) -> Op | None:
    return _select(input, index.tolist()) if dim == 1 and isinstance(index, Tensor) else None


@rule("getitem")
def _slice(input: Op, key: Any) -> Op | None:
    if not (isinstance(input, Op) and isinstance(key, tuple) and len(key) > 1 and isinstance(key[1], slice)):
        return None
    whole = all(part is Ellipsis or (isinstance(part, slice) and part == slice(None)) for part in key[:1] + key[2:])
    return _select(input, range(input.channels)[key[1]]) if whole and key[0] is not Ellipsis else None


@rule("channel_shuffle")
def _shuffle(input: Op, groups: int) -> Op:
    return _select(input, torch.arange(input.channels).view(groups, -1).T.flatten().tolist(), groups)


@rule("transpose")
def _transpose(input: Op, dim0: int, dim1: int) -> Op:
    return Op("unknown", [input], {"function": "transpose", "dims": {dim0, dim1}})


@rule("permute")
def _permute(input: Op, *dims: Any) -> Op | list[Op] | None:
    return _transpose(input, 1, 2) if dims in ((0, 2, 1, 3, 4), ((0, 2, 1, 3, 4),)) else None


def reshaped(input: Op, shape: tuple[int, ...]) -> Op | list[Op] | None:
    """Any function that changes only the shape, which is all that has to be known of it."""
    if input.shape == shape or (input.shape[:2] == shape[:2] and math.prod(shape[2:]) == 1):
        return Op("reshape", [input])
    if len(input.shape) == 4 and shape == (input.shape[0], math.prod(input.shape[1:])):
        return Op("flatten", [input])
    if input.attrs.get("dims") == {1, 2} and (grouped := input.inputs[0]).attrs.get("function") in RESHAPES:
        source = grouped.inputs[0]  # view, transpose and view again is how a channel shuffle is usually written
        if (
            source.shape == shape
            and len(shape) == 4
            and (grouped.shape[0], *grouped.shape[3:]) == (shape[0], *shape[2:])
        ):
            return _shuffle(source, grouped.shape[1])
    return None


RESHAPES = {"view", "reshape", "flatten", "squeeze", "unsqueeze"}


def _pool(input: Op, how: str, kernel: Any, stride: Any, padding: Any, **attrs: Any) -> Op:
    window = {"kernel": _pair(kernel), "stride": _pair(stride or kernel), "padding": _pair(padding)}
    return Op("pool", [input], {"function": how, **window, **attrs})


@rule("max_pool2d")
def _max_pool(
    input: Op,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Op | None:
    return _pool(input, "max", kernel_size, stride, padding) if _pair(dilation) == (1, 1) else None


@rule("avg_pool2d")
def _average_pool(
    input: Op,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Op | None:
    if divisor_override:
        return None
    if _pair(kernel_size) == input.shape[2:] and _pair(padding) == (0, 0):
        return Op("mean", [input])
    return _pool(input, "average", kernel_size, stride, padding, count_padding=count_include_pad)


@rule("adaptive_avg_pool2d")
def _adaptive_pool(input: Op, output_size: Any) -> Op | None:
    return Op("mean", [input]) if _pair(output_size) == (1, 1) else None


@rule("mean")
def _mean(input: Op, dim: Any = None, keepdim: bool = False) -> Op | None:
    spatial = len(input.shape) == 4 and isinstance(dim, Sequence) and {axis % 4 for axis in dim} == {2, 3}
    return Op("mean", [input]) if spatial else None


@rule("interpolate")
def _upsample(
    input: Op,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Op | None:
    whole = scale_factor is None or all(factor % 1 == 0 for factor in torch.as_tensor(scale_factor).flatten())
    plain = whole and mode in ("nearest", "bilinear") and not antialias and len(input.shape) == 4
    return Op("upsample", [input], {"function": mode, "align_corners": bool(align_corners)}) if plain else None


@rule("pad")
def _pad(input: Op, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Op | None:
    plain = mode == "constant" and len(pad) == len(input.shape) == 4 and min(pad) >= 0
    return Op("pad", [input], {"padding": (pad[2], pad[0]), "value": value or 0.0}) if plain else None
