"""PyTorch functions written in terms of simpler ones that native has kernels for.

They take the place of the originals while a model is traced and calibrated. Each has its original's signature, and
returns None for a use that it leaves alone. Calls in float64, which work out constants, are left alone too.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from compress.blocks import resampling
from compress.graph.ops import Op
from compress.graph.rules import RULES
from compress.graph.rules.base import pair

Decomposition = Callable[..., Any]
DECOMPOSITIONS: dict[str, Decomposition] = {}


def decomposes(*functions: str) -> Callable[[Decomposition], Decomposition]:
    def register(decomposition: Decomposition) -> Decomposition:
        DECOMPOSITIONS.update(dict.fromkeys(functions, decomposition))
        return decomposition

    return register


class Decompositions(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        decomposition, kwargs = DECOMPOSITIONS.get(getattr(func, "__name__", "")), kwargs or {}
        if decomposition and args and isinstance(args[0], Tensor) and args[0].dtype == torch.float32:
            try:
                with self:  # a decomposition may call others
                    result = decomposition(*args, **{"dim" if key == "axis" else key: kwargs[key] for key in kwargs})
            except TypeError:  # an argument that it does not take
                result = None
            if result is not None:
                return result
        return func(*args, **kwargs)


def _along_channels(values: Tensor, x: Tensor) -> Tensor:
    return values.view(-1, *[1] * (x.ndim - 2))


@decomposes("conv1d")
def _conv1d(
    x: Tensor, weight: Tensor, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Tensor:
    padding = padding if isinstance(padding, str) else (0, pair(padding)[0])
    return F.conv2d(
        x.unsqueeze(2), weight.unsqueeze(2), bias, (1, pair(stride)[0]), padding, (1, pair(dilation)[0]), groups
    ).squeeze(2)


@decomposes("conv_transpose2d")
def _conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Tensor:
    """Output pixels with the same remainders by the stride, a *phase*, meet the same taps of the kernel.

    So an ordinary convolution computes every phase as channels of its own, which are then interleaved and cropped.
    """
    (down, across), (top, left), gaps = pair(stride), pair(padding), pair(dilation)
    spans = [(side - 1) * gap + 1 for side, gap in zip(weight.shape[2:], gaps, strict=True)]
    rows, columns = math.ceil(spans[0] / down), math.ceil(spans[1] / across)  # the taps of each phase
    spread = weight.new_zeros(*weight.shape[:2], rows * down, columns * across)
    spread[..., : spans[0] : gaps[0], : spans[1] : gaps[1]] = weight
    inputs, outputs = len(weight) // groups, weight.shape[1]  # of a group
    phases = spread.view(groups, inputs, outputs, rows, down, columns, across).flip(3, 5).permute(0, 4, 6, 2, 1, 3, 5)
    if bias is not None:
        bias = bias.view(groups, 1, outputs).expand(-1, down * across, -1).flatten()
    sides = zip(x.shape[2:], (down, across), (top, left), spans, pair(output_padding), strict=True)
    height, width = ((side - 1) * step - 2 * pad + span + extra for side, step, pad, span, extra in sides)
    below, right = math.ceil((top + height) / down) - x.shape[2], math.ceil((left + width) / across) - x.shape[3]
    if any(border := (columns - 1, max(right, 0), rows - 1, max(below, 0))):
        x = F.pad(x, border)
    y = F.conv2d(x, phases.reshape(-1, inputs, rows, columns), bias, groups=groups)
    count, _, cell_rows, cell_columns = y.shape
    y = y.view(count, groups, down, across, outputs, cell_rows, cell_columns).permute(0, 1, 4, 5, 2, 6, 3)
    return y.reshape(count, -1, cell_rows * down, cell_columns * across)[:, :, top : top + height, left : left + width]


@decomposes("prelu")
def _prelu(x: Tensor, weight: Tensor) -> Tensor:
    return x.relu() + x.clamp(max=0) * _along_channels(weight, x)


@decomposes("sum")
def _sum(x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    mean = x.mean(dim, keepdim)
    return mean * (x.numel() / mean.numel())


@decomposes("amin")
def _amin(x: Tensor, dim: Any = (), keepdim: bool = False) -> Tensor:
    return -(-x).amax(dim, keepdim)


@decomposes("var")
def _var(x: Tensor, dim: Any = None, unbiased: bool = True, keepdim: bool = False, correction: Any = None) -> Tensor:
    variance = (x - x.mean(dim, keepdim=True)).square().mean(dim, keepdim)
    count = x.numel() / variance.numel()
    return variance * (count / (count - (unbiased if correction is None else correction)))


DECOMPOSITIONS["std"] = lambda x, *args, **kwargs: _var(x, *args, **kwargs).sqrt()


@decomposes("var_mean")
def _var_mean(x: Tensor, dim: Any, unbiased: bool = True, keepdim: bool = False, correction: Any = None) -> Any:
    return _var(x, dim, unbiased, keepdim, correction), x.mean(dim, keepdim)


@decomposes("norm", "linalg_vector_norm")
def _norm(x: Tensor, p: Any = 2, dim: Any = None, keepdim: bool = False, **others: Any) -> Tensor | None:
    euclidean = others.pop("ord", p) in (2, "fro") and not any(others.values())
    return x.square().sum(dim, keepdim).sqrt() if euclidean else None


@decomposes("linalg_norm")
def _linalg_norm(x: Tensor, ord: Any = None, dim: Any = None, keepdim: bool = False) -> Tensor | None:
    """Over two axes, an order of 2 means the largest singular value."""
    return _norm(x, 2, dim, keepdim) if ord is None or (ord == 2 and isinstance(dim, int)) else None


@decomposes("normalize")
def _normalize(x: Tensor, p: float = 2, dim: int = 1, eps: float = 1e-12, out: None = None) -> Tensor:
    return x / x.norm(p, dim, keepdim=True).clamp(min=eps)


@decomposes("softmax")
def _softmax(x: Tensor, dim: int, _stacklevel: int = 3, dtype: None = None) -> Tensor | None:
    if dim is None:
        return None
    weights = (x - x.amax(dim, keepdim=True)).exp()
    return weights * weights.sum(dim, keepdim=True).reciprocal()


@decomposes("log_softmax")
def _log_softmax(x: Tensor, dim: int, _stacklevel: int = 3, dtype: None = None) -> Tensor | None:
    if dim is None:
        return None
    shifted = x - x.amax(dim, keepdim=True)
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


def _standardise(x: Tensor, mean: Callable[[Tensor], Tensor], eps: float, weight: Any, bias: Any) -> Tensor:
    centred = x - mean(x)
    y = centred * (mean(centred.square()) + eps).rsqrt()
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


@decomposes("layer_norm")
def _layer_norm(
    x: Tensor, normalized_shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    axes = tuple(range(-len(normalized_shape), 0))
    return _standardise(x, lambda values: values.mean(axes, keepdim=True), eps, weight, bias)


@decomposes("rms_norm")
def _rms_norm(x: Tensor, normalized_shape: Sequence[int], weight: Any = None, eps: float | None = None) -> Tensor:
    power = x.square().mean(tuple(range(-len(normalized_shape), 0)), keepdim=True)
    y = x * (power + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
    return y if weight is None else y * weight


@decomposes("group_norm")
def _group_norm(x: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Tensor:
    def mean_of_group(values: Tensor) -> Tensor:
        means = values.mean(tuple(range(2, x.ndim)), keepdim=True) if x.ndim > 2 else values
        if num_groups == x.shape[1]:
            return means
        grouped = means.reshape(len(x), num_groups, -1)
        return grouped.mean(2, keepdim=True).expand_as(grouped).reshape(means.shape)

    weight, bias = (None if each is None else _along_channels(each, x) for each in (weight, bias))
    return _standardise(x, mean_of_group, eps, weight, bias)


@decomposes("instance_norm")
def _instance_norm(
    x: Tensor,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor | None:
    return _group_norm(x, x.shape[1], weight, bias, eps) if use_input_stats else None


def _adaptive_pool(average: bool, x: Tensor, output_size: Any, return_indices: bool = False) -> Tensor | None:
    return None if pair(output_size) == (1, 1) or x.ndim != 4 else resampling.adaptive_pool(average, x, output_size)


@decomposes("adaptive_avg_pool1d")
def _adaptive_pool1d(x: Tensor, output_size: Any) -> Tensor:
    return F.adaptive_avg_pool2d(x.unsqueeze(2), (1, pair(output_size)[0])).squeeze(2)


@decomposes("interpolate")
def _interpolate(x: Tensor, **options: Any) -> Tensor | None:
    has_kernel = RULES["interpolate"](Op("input", [], shape=tuple(x.shape)), **options)
    return None if has_kernel or x.ndim != 4 else resampling.interpolate(x, **options)


@decomposes("add")
def _scaled_add(x: Tensor, other: Any, *, alpha: float) -> Tensor:
    return x + other * alpha


DECOMPOSITIONS["adaptive_avg_pool2d"] = partial(_adaptive_pool, True)
DECOMPOSITIONS["adaptive_max_pool2d"] = partial(_adaptive_pool, False)
DECOMPOSITIONS["addcmul"] = lambda x, first, second, value=1: x + first * second * value
DECOMPOSITIONS["glu"] = lambda x, dim=-1: x.chunk(2, dim)[0] * x.chunk(2, dim)[1].sigmoid()
DECOMPOSITIONS["empty_like"], DECOMPOSITIONS["new_empty"] = torch.zeros_like, Tensor.new_zeros
DECOMPOSITIONS["lerp"] = lambda x, end, weight: x + (end - x) * weight
DECOMPOSITIONS["tanhshrink"] = lambda x: x - x.tanh()
DECOMPOSITIONS["softshrink"] = lambda x, lambd=0.5: x - x.clamp(-lambd, lambd)


@decomposes("matmul")
def _matmul(x: Tensor, other: Tensor) -> Tensor | None:
    """A vector on the right is how some detectors take the mean of a distribution over distances."""
    if x.ndim < 2 or other.ndim > 2:
        return None
    return F.linear(x, other.T) if other.ndim == 2 else F.linear(x, other[None]).squeeze(-1)


DECOMPOSITIONS["linear"] = lambda x, weight: _matmul(x, weight) if weight.ndim == 1 else None
