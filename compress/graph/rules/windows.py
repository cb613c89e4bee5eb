"""Pooling, resizing and padding."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from compress.graph.ops import Op
from compress.graph.rules.base import RULES, pair, rule
from compress.graph.rules.reductions import reduce


def _pool(input: Op, function: str, kernel: Any, stride: Any, padding: Any, **attrs: Any) -> Op | None:
    window = {"kernel": pair(kernel), "stride": pair(stride or kernel), "padding": pair(padding)}
    return Op("pool", [input], {"function": function, **window, **attrs}) if len(input.shape) == 4 else None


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
    return _pool(input, "max", kernel_size, stride, padding) if pair(dilation) == (1, 1) else None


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
    if pair(kernel_size) == input.shape[2:] and pair(padding) == (0, 0):
        return reduce("mean", input, (2, 3), keepdim=True)
    return _pool(input, "average", kernel_size, stride, padding, count_padding=count_include_pad)


def _adaptive_pool(function: str, input: Op, output_size: Any, return_indices: bool = False) -> Op | None:
    if len(input.shape) != 4:
        return None
    if pair(output_size) == (1, 1):
        return reduce("mean" if function == "average" else function, input, (2, 3), keepdim=True)
    return Op("adaptive_pool", [input], {"function": function})


RULES["adaptive_avg_pool2d"] = partial(_adaptive_pool, "average")
RULES["adaptive_max_pool2d"] = partial(_adaptive_pool, "max")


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
    if mode not in ("nearest", "bilinear") or antialias or len(input.shape) != 4:
        return None
    if (
        scale_factor is not None
        and not recompute_scale_factor
        and (np.multiply(input.shape[2:], scale_factor) % 1).any()
    ):
        return None  # PyTorch samples by the factor, which is then not the ratio of the sizes
    return Op("upsample", [input], {"function": mode, "align_corners": bool(align_corners)})


@rule("pad")
def _pad(input: Op, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Op | None:
    """The other modes, and crops, only move elements."""
    plain = mode == "constant" and len(pad) == len(input.shape) == 4 and min(pad) >= 0 and input.axis == 1
    return Op("pad", [input], {"padding": (pad[2], pad[0]), "value": value or 0.0}) if plain else None
