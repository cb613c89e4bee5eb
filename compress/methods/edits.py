"""Applying edits to a model. Methods make their changes through here, and loading a folder replays them."""

from collections.abc import Iterable

import torch
from torch import nn

from compress.blocks import BLOCKS
from compress.blocks.layers import ChannelMap
from compress.card import Replace, Select, card_of, update_card


def _keep(module: nn.Module, names: Iterable[str], dim: int, index: Iterable[int] | None) -> None:
    for name in names:
        old = getattr(module, name)
        if old is not None and index is not None:
            new = old.detach().index_select(dim, torch.tensor(index, device=old.device))
            setattr(module, name, nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new)


def _select(module: nn.Module, inputs: tuple[int, ...] | None, outputs: tuple[int, ...] | None) -> None:
    if isinstance(module, ChannelMap):
        _keep(module, ["index"], 0, outputs)
        if inputs is not None:
            module.index = module.index.new_tensor([inputs.index(old) for old in module.index.tolist()])
    elif isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
        _keep(module, ["weight", "bias", "running_mean", "running_var"], 0, outputs)
        module.num_features = len(module.get_buffer("running_mean"))
    elif isinstance(module, nn.Linear):
        _keep(module, ["weight", "bias"], 0, outputs)
        _keep(module, ["weight"], 1, inputs)
        module.out_features, module.in_features = module.weight.shape
    else:
        assert isinstance(module, nn.Conv2d)
        _keep(module, ["weight", "bias"], 0, outputs)
        if inputs is not None and module.groups == module.in_channels > 1:
            module.groups = len(inputs)
        elif inputs is not None:  # every group keeps the same positions as the first
            _keep(module, ["weight"], 1, inputs[: len(inputs) // module.groups])
        module.out_channels, module.in_channels = len(module.weight), module.weight.shape[1] * module.groups


def apply(model: nn.Module, edit: Replace | Select) -> nn.Module:
    """Change `model` in place, record the edit on its card, and return the layer as it now is."""
    layer = model.get_submodule(edit.layer)
    if isinstance(edit, Select):
        if isinstance(layer, nn.Linear) and edit.inputs and hasattr(model, "reset_classifier"):
            for name in ("num_features", "head_hidden_size"):  # timm builds a new classifier from these
                if getattr(model, name, None) == layer.in_features:
                    setattr(model, name, len(edit.inputs))
        _select(layer, edit.inputs, edit.outputs)
    else:
        block = BLOCKS[edit.block](**edit.arguments).to(layer.get_parameter("weight")).train(layer.training)
        for name in edit.absorbed:
            model.set_submodule(name, nn.Identity())
        model.set_submodule(edit.layer, layer := block)
    update_card(model, edits=(*card_of(model).edits, edit))
    return layer
