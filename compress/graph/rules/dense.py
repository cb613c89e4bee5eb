"""Layers that multiply by weights."""

from typing import Any

from torch import Tensor

from compress.graph.ops import Op
from compress.graph.rules.base import are_constant, pair, rule


def _window(weight: Tensor, stride: Any, padding: Any, dilation: Any) -> dict[str, tuple[int, int]]:
    if isinstance(padding, str):  # for an even kernel, "same" puts the odd pixel after
        spans = [step * (side - 1) for step, side in zip(pair(dilation), pair(weight.shape[2:]), strict=True)]
        padding = [span // 2 if padding == "same" else 0 for span in spans]
    return {"stride": pair(stride), "padding": pair(padding), "dilation": pair(dilation)}


@rule("conv1d", "conv2d")
def _conv(
    input: Op, weight: Tensor, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Op | None:
    if not are_constant(weight, bias) or len(input.shape) != weight.ndim:
        return None
    attrs = {"weight": weight, "bias": bias, "groups": groups, **_window(weight, stride, padding, dilation)}
    return Op("conv" if weight.ndim == 4 else "conv1d", [input], attrs)


@rule("conv_transpose2d")
def _conv_transpose(
    input: Op,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Op | None:
    if not are_constant(weight, bias) or len(input.shape) != 4:
        return None
    attrs = {"weight": weight, "bias": bias, "groups": groups, **_window(weight, stride, padding, dilation)}
    return Op("conv_transpose", [input], attrs)


@rule("linear")
def _linear(input: Op, weight: Tensor, bias: Any = None) -> Op | None:
    if not are_constant(weight, bias) or len(input.shape) < 2 or weight.ndim != 2:
        return None
    return Op("linear", [input], {"weight": weight, "bias": bias, "groups": 1}, axis=len(input.shape) - 1)
