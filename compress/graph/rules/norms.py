"""Normalisation layers."""

from collections.abc import Sequence
from typing import Any

from compress.graph.ops import Op
from compress.graph.rules.base import are_constant, rule


@rule("batch_norm")
def _batch_norm(
    input: Op,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Op | None:
    if training or not are_constant(running_mean, running_var, weight, bias):
        return None
    scale = (1 if weight is None else weight) / (running_var + eps).sqrt()
    return Op("norm", [input], {"scale": scale, "shift": (0 if bias is None else bias) - running_mean * scale})


@rule("group_norm")
def _group_norm(input: Op, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Op | None:
    attrs = {"groups": num_groups, "weight": weight, "bias": bias, "eps": eps}
    return Op("group_norm", [input], attrs) if are_constant(weight, bias) else None


@rule("instance_norm")
def _instance_norm(
    input: Op,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Op | list[Op] | None:
    if use_input_stats:
        return _group_norm(input, input.shape[1], weight, bias, eps)
    return _batch_norm(input, running_mean, running_var, weight, bias, eps=eps)


@rule("layer_norm")
def _layer_norm(
    input: Op, normalized_shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Op | None:
    attrs = {"axes": len(normalized_shape), "weight": weight, "bias": bias, "eps": eps}
    return Op("layer_norm", [input], attrs, axis=input.axis) if are_constant(weight, bias) else None
