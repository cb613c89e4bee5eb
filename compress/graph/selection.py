"""How each type of module keeps only some of its channels. Pruning through a new type takes one entry here."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from compress.blocks.layers import ChannelMap

Index = Sequence[int] | None  # the channels that stay, in their new order; None keeps all
Selector = Callable[[Any, Index, Index], None]  # takes the module, its inputs and its outputs
SELECTORS: dict[type[nn.Module], Selector] = {}


def selects(*types: type[nn.Module]) -> Callable[[Selector], Selector]:
    def register(selector: Selector) -> Selector:
        SELECTORS.update(dict.fromkeys(types, selector))
        return selector

    return register


def selector_for(module: nn.Module | None) -> Selector | None:
    return next((SELECTORS[base] for base in type(module).__mro__ if base in SELECTORS), None)


def keep(module: nn.Module, names: Iterable[str], axis: int, index: Index) -> None:
    """Index one axis of the named parameters and buffers, of those that the module has."""
    for name in names:
        old = getattr(module, name, None)
        if old is not None and index is not None:
            new = old.detach().index_select(axis, torch.tensor(index, device=old.device))
            setattr(module, name, nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new)


def _first_group(index: Index, groups: int) -> Index:
    """Every group keeps the same positions as the first."""
    return index and index[: len(index) // groups]


@selects(nn.Conv2d)
def _convolution(conv: nn.Conv2d, inputs: Index, outputs: Index) -> None:
    keep(conv, ["weight", "bias", "gain"], 0, outputs)  # timm's weight-standardised convolutions have a gain
    if inputs is not None and conv.groups == conv.in_channels > 1:
        conv.groups = len(inputs)
    else:
        keep(conv, ["weight"], 1, _first_group(inputs, conv.groups))
    conv.out_channels, conv.in_channels = len(conv.weight), conv.weight.shape[1] * conv.groups


@selects(nn.ConvTranspose2d)
def _transposed(conv: nn.ConvTranspose2d, inputs: Index, outputs: Index) -> None:
    """Its weight is inputs × outputs of one group, the other way round from a convolution's."""
    keep(conv, ["weight"], 0, inputs)
    keep(conv, ["bias"], 0, outputs)
    if inputs is not None and conv.groups == conv.in_channels > 1:
        conv.groups = len(inputs)
    else:
        keep(conv, ["weight"], 1, _first_group(outputs, conv.groups))
    conv.in_channels, conv.out_channels = len(conv.weight), conv.weight.shape[1] * conv.groups


@selects(nn.Linear)
def _linear(linear: nn.Linear, inputs: Index, outputs: Index) -> None:
    keep(linear, ["weight", "bias"], 0, outputs)
    keep(linear, ["weight"], 1, inputs)
    linear.out_features, linear.in_features = linear.weight.shape


@selects(nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm, nn.InstanceNorm2d)
def _batch_norm(norm: nn.BatchNorm2d, inputs: Index, outputs: Index) -> None:
    keep(norm, ["weight", "bias", "running_mean", "running_var"], 0, outputs)
    if outputs is not None:
        norm.num_features = len(outputs)


@selects(nn.GroupNorm)
def _group_norm(norm: nn.GroupNorm, inputs: Index, outputs: Index) -> None:
    keep(norm, ["weight", "bias"], 0, outputs)
    if outputs is not None:
        if norm.num_groups == norm.num_channels:
            norm.num_groups = len(outputs)
        norm.num_channels = len(outputs)


@selects(nn.LayerNorm)
def _layer_norm(norm: nn.LayerNorm, inputs: Index, outputs: Index) -> None:
    """The channels are the first of the axes that it normalises."""
    keep(norm, ["weight", "bias"], 0, outputs)
    if outputs is not None:
        norm.normalized_shape = (len(outputs), *norm.normalized_shape[1:])


@selects(nn.PReLU)
def _prelu(prelu: nn.PReLU, inputs: Index, outputs: Index) -> None:
    if prelu.num_parameters > 1:
        keep(prelu, ["weight"], 0, outputs)
        prelu.num_parameters = len(prelu.weight)


@selects(ChannelMap)
def _channel_map(channel_map: ChannelMap, inputs: Index, outputs: Index) -> None:
    channel_map.select(inputs, outputs)
