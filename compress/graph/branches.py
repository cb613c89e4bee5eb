"""Heads that run only in training. An edit has to keep them working, though they cost nothing once deployed."""

import contextlib

import torch
from torch import Tensor, nn

from compress.errors import UserError
from compress.graph.trace import Graph, trace


def _start_training(module: nn.Module, _: object) -> None:
    module.training = True  # this module alone: its BatchNorms keep their statistics, and trace() puts it back


def trace_with_heads(model: nn.Module, example: Tensor, holders: frozenset[str] = frozenset()) -> Graph:
    """With the heads of `training_outputs`, and those that the `holders` run under `if self.training`."""
    with contextlib.ExitStack() as hooks, torch.random.fork_rng(devices=[]):
        for name in holders:
            hooks.enter_context(model.get_submodule(name).register_forward_pre_hook(_start_training))
        return trace(model, example, training_outputs=True)


def weighted_layers(graph: Graph) -> set[str]:
    return {op.layer for op in graph.ops if op.macs}


def head_holders(model: nn.Module, example: Tensor, graph: Graph) -> frozenset[str]:
    """The modules that run more layers in training than in `graph`, as GoogLeNet runs its auxiliary heads."""
    layers = (name for name, module in model.named_modules() if isinstance(module, nn.Conv2d | nn.Linear))
    idle = [name.split(".") for name in layers if not graph.calls[name]]
    ancestors = {".".join(path[:depth]) for path in idle for depth in range(len(path))}
    holders = frozenset(name for name in ancestors if graph.calls[name] and not hasattr(model, "training_outputs"))
    with contextlib.suppress(UserError, ValueError):  # such as a detector that wants its targets in training
        if holders and weighted_layers(trace_with_heads(model, example, holders)) > weighted_layers(graph):
            return holders
    return frozenset()
