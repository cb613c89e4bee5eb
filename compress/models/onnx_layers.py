"""ONNX operators that become PyTorch's own modules: those with weights, and activations.

A builder takes the node's inputs after the first, which are all constants, and its attributes by name. It raises for a
use that no module stands for.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from compress.models.onnx_ops import Ints, require

Array = np.ndarray


def _holding(module: nn.Module, **arrays: Array | None) -> nn.Module:
    """Modules are made on the meta device, where their initialisation takes no time and no random numbers."""
    state = {name: torch.tensor(array) for name, array in arrays.items() if array is not None}
    require(all(tensor.dtype == torch.float32 for name, tensor in state.items() if name != "num_batches_tracked"))
    module.load_state_dict(state, assign=True)
    return module


def _window(weight: Array, strides: Ints | None, pads: Ints | None, dilations: Ints | None) -> dict[str, Any]:
    rank = weight.ndim - 2
    pads = pads or [0] * 2 * rank
    require(pads[:rank] == pads[rank:])
    window = {"stride": strides or [1] * rank, "padding": pads[:rank], "dilation": dilations or [1] * rank}
    return {"kernel_size": weight.shape[2:], **{name: tuple(values) for name, values in window.items()}}


def _conv(
    weight: Array,
    bias: Array | None = None,
    *,
    group: int = 1,
    strides: Ints | None = None,
    pads: Ints | None = None,
    dilations: Ints | None = None,
    kernel_shape: Ints | None = None,
    auto_pad: str = "NOTSET",
) -> nn.Module:
    require(auto_pad in ("NOTSET", "VALID"))
    kind = {3: nn.Conv1d, 4: nn.Conv2d, 5: nn.Conv3d}[weight.ndim]
    window = _window(weight, strides, pads, dilations)
    conv = kind(weight.shape[1] * group, len(weight), **window, groups=group, bias=bias is not None, device="meta")
    return _holding(conv, weight=weight, bias=bias)


def _conv_transpose(
    weight: Array,
    bias: Array | None = None,
    *,
    group: int = 1,
    strides: Ints | None = None,
    pads: Ints | None = None,
    dilations: Ints | None = None,
    output_padding: Ints = (0, 0),
    kernel_shape: Ints | None = None,
    auto_pad: str = "NOTSET",
) -> nn.Module:
    require(weight.ndim == 4 and auto_pad in ("NOTSET", "VALID"))
    window = _window(weight, strides, pads, dilations)
    window["output_padding"] = tuple(output_padding)
    outputs = weight.shape[1] * group
    conv = nn.ConvTranspose2d(len(weight), outputs, **window, groups=group, bias=bias is not None, device="meta")
    return _holding(conv, weight=weight, bias=bias)


def _linear(
    weight: Array, bias: Array | None = None, *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> nn.Module:
    require(weight.ndim == 2 and not transA)
    weight = np.ascontiguousarray(weight if transB else weight.T) * np.float32(alpha)
    if bias is not None:
        bias = np.broadcast_to(bias, (1, len(weight)))[0] * np.float32(beta)
    return _holding(nn.Linear(weight.shape[1], len(weight), bias is not None, device="meta"), weight=weight, bias=bias)


def _batch_norm(
    weight: Array, bias: Array, mean: Array, var: Array, *, epsilon: float = 1e-5, training_mode: int = 0, **_: Any
) -> nn.Module:
    """For maps. A norm of vectors or sequences is replaced once its input is known."""
    require(not training_mode)
    statistics = {"running_mean": mean, "running_var": var, "num_batches_tracked": np.array(0)}
    return _holding(nn.BatchNorm2d(len(weight), epsilon, device="meta"), weight=weight, bias=bias, **statistics)


def for_vectors(norm: nn.BatchNorm2d) -> nn.Module:
    flat = nn.BatchNorm1d(norm.num_features, norm.eps)
    flat.load_state_dict(norm.state_dict())
    return flat.eval()


def _group_norm(
    weight: Array, bias: Array, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> nn.Module:
    return _holding(nn.GroupNorm(num_groups, len(weight), epsilon, device="meta"), weight=weight, bias=bias)


def _layer_norm(
    weight: Array, bias: Array | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> nn.Module:
    require(axis >= 0 or -axis == weight.ndim)
    norm = nn.LayerNorm(list(weight.shape), epsilon, bias=bias is not None, device="meta")
    return _holding(norm, weight=weight, bias=bias)


def _prelu(slope: Array) -> nn.Module:
    return _holding(nn.PReLU(slope.size, device="meta"), weight=slope.reshape(-1))


def _clip(min: Any = None, max: Any = None) -> nn.Module:
    limits = tuple(None if limit is None else np.asarray(limit).item() for limit in (min, max))
    return {(0, 6): nn.ReLU6, (0, None): nn.ReLU}[limits]()  # type: ignore[index]


def is_pytorchs_hard_sigmoid(alpha: float = 0.2, beta: float = 0.5) -> bool:
    return math.isclose(alpha, 1 / 6, rel_tol=1e-6) and beta == 0.5


def _hard_sigmoid(**attributes: float) -> nn.Module:
    require(is_pytorchs_hard_sigmoid(**attributes))
    return nn.Hardsigmoid()


def _swish(alpha: float = 1) -> nn.Module:
    require(alpha == 1)
    return nn.SiLU()


def _selu(alpha: float = 1.67326319, gamma: float = 1.05070102) -> nn.Module:
    require(np.allclose((alpha, gamma), (1.67326319, 1.05070102)))
    return nn.SELU()


LAYERS: dict[str, Callable[..., nn.Module]] = {
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Gemm": _linear,
    "MatMul": _linear,
    "BatchNormalization": _batch_norm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": lambda weight, bias, **rest: _group_norm(weight, bias, num_groups=len(weight), **rest),
    "LayerNormalization": _layer_norm,
    "PRelu": _prelu,
    "Celu": nn.CELU,
    "Clip": _clip,
    "Elu": nn.ELU,
    "Gelu": nn.GELU,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": nn.Hardswish,
    "LeakyRelu": lambda alpha=0.01: nn.LeakyReLU(alpha),
    "Mish": nn.Mish,
    "Relu": nn.ReLU,
    "Selu": _selu,
    "Sigmoid": nn.Sigmoid,
    "Softplus": nn.Softplus,
    "Swish": _swish,
    "Tanh": nn.Tanh,
}
