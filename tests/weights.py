"""Random weights that behave like trained ones. The benchmarks use them too."""

import torch
from torch import nn

from compress.blocks import GhostPE


@torch.no_grad()
def lively(model, example):
    """Non-zero gates and non-trivial BatchNorms, with statistics that keep the signal alive to the output."""
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    for module in model.modules():
        if isinstance(module, GhostPE) and module.gate:
            module.gate.weight.normal_(std=0.5)
    for norm in norms:
        norm.weight.uniform_(0.5, 1.5)
        norm.bias.normal_(std=0.3)
        norm.momentum = 1.0
    model.train()(torch.randn(4, *example.shape[1:]))
    for norm in norms:
        norm.running_var.add_(0.5 * norm.running_var.mean())
        norm.momentum = 0.1
    return model.eval()
