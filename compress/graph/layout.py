"""Channels-last maps are faster, but not every model can take them: `x.view(len(x), -1)` fails on one."""

import torch
from torch import Tensor, nn

from compress.graph.trace import evaluating


def layout_for(model: nn.Module, example: Tensor) -> torch.memory_format:
    """For the inputs of this model, as it is."""
    try:
        with evaluating(model):
            model(example.clone(memory_format=torch.channels_last))
    except RuntimeError:
        return torch.contiguous_format
    return torch.channels_last


def lay_out(model: nn.Module, example: Tensor) -> torch.memory_format:
    """Put the weights in the faster layout that works, and return it."""
    layout = layout_for(model.to(memory_format=torch.channels_last), example)
    model.to(memory_format=layout)
    return layout
