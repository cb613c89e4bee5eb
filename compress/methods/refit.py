"""Repair after a swap: each dense layer is fitted by ridge regression to what it gave out in the original model.

One pass of the changed model does it all. A hook refits each layer just before it runs, so every layer sees the
inputs that the repaired layers before it really produce.
"""

import contextlib
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from compress.graph.ops import Op
from compress.graph.trace import Graph, evaluating, trace

POSITIONS = 12_000  # sampled per layer
RIDGE = 0.01  # the pull towards the inherited weights, relative to the mean variance of a layer's inputs


def _positions(shape: tuple[int, ...]) -> tuple[Tensor, Tensor, Tensor]:
    """The same random (image, row, column) triples for any two maps of one size."""
    grid = (shape[0], *(shape[2:] or (1, 1)))
    order = torch.randperm(grid[0] * grid[1] * grid[2], generator=torch.Generator().manual_seed(0))
    image, row, column = torch.unravel_index(order[:POSITIONS], grid)
    return image, row, column


def _patches(op: Op, x: Tensor) -> Tensor:
    """What the layer's filters see at the sampled positions: positions × groups × inputs of a filter."""
    image, row, column = _positions((len(x), *op.shape[1:]))
    if op.kind == "linear":
        return x[image, None]
    (top, left), (down, across), dilation = op.attrs["padding"], op.attrs["stride"], op.attrs["dilation"]
    height, width = op.attrs["weight"].shape[2:]
    if (height, width, top, left) != (1, 1, 0, 0):
        x = F.pad(x, (left, left + 1, top, top + 1))
    rows, columns = row * down, column * across
    taps = [x[image, :, rows + i * dilation[0], columns + j * dilation[1]] for i in range(height) for j in range(width)]
    return torch.stack(taps, dim=-1).view(len(image), op.attrs["groups"], -1)


def _fit(op: Op, norm: Op | None, target: Tensor, layer: nn.Conv2d | nn.Linear, inputs: Tensor) -> Tensor:
    """Returns what is still missing of `target`, which is without the original's bias. The intercept goes to this
    layer's bias, or to its BatchNorm's mean."""
    x = _patches(op, inputs).transpose(0, 1)
    weight = layer.weight.reshape(len(x), -1, x.shape[-1])
    error = target.view(len(target), len(x), -1).transpose(0, 1) - x @ weight.mT
    if error.square().mean() <= 1e-8 * target.square().mean():  # nothing before this layer has changed
        return torch.zeros_like(target)
    has_intercept = layer.bias is not None or norm is not None
    mean = x.mean(dim=1, keepdim=True) * has_intercept
    x = x - mean
    gram = (x.mT @ x).double()
    diagonal = gram.diagonal(dim1=1, dim2=2)
    diagonal += (RIDGE + x.shape[2] / x.shape[1]) * diagonal.mean() + 1e-12  # few samples call for a stronger pull
    change = torch.linalg.solve(gram, (x.mT @ error).double()).to(x)
    layer.weight.add_(change.mT.reshape(layer.weight.shape))
    intercept = (error.mean(dim=1, keepdim=True) - mean @ change).flatten()
    if layer.bias is not None:
        layer.bias.add_(intercept)
    elif norm and norm.module:
        norm.module.get_buffer("running_mean").sub_(intercept)
    left = error - error.mean(dim=1, keepdim=True) * has_intercept - x @ change
    return left.transpose(0, 1).flatten(1)


def _repair(graph: Graph, op: Op, target: Tensor, missing: dict[Op, Tensor], layer: Any, args: tuple[Tensor]) -> None:
    """A layer that ends a residual branch also makes up for what the shortcut is `missing`, so errors do not add up."""
    norm = graph.follower(op, "norm")
    last, scale = norm or op, norm.attrs["scale"] if norm else torch.ones(())
    total = graph.follower(last, "add")
    for shortcut in total.inputs if total else ():
        if shortcut in missing and shortcut.shape == last.shape:
            silent = scale.abs() < 0.01 * scale.abs().median()  # it would take huge weights to be heard
            target = target + torch.where(silent | (scale == 0), 0, missing.pop(shortcut) / scale)
    left = _fit(op, norm, target, layer, args[0]) * scale
    for result in (last, total):
        if result and any(user.kind == "add" for user in result.users):  # nothing else will ask for it
            missing[result] = left


def _moments(x: Tensor) -> Tensor:
    """Channels × (variance, mean)."""
    return torch.stack(torch.var_mean(x, dim=(0, 2, 3), correction=0), dim=1)


def _recentre(original: Tensor | None, norm: nn.BatchNorm2d, args: tuple[Tensor]) -> None:
    """Adopt the moments of the new input, so that training starts from this model.

    The function stays as it is, unless the moments of the `original` input are given. Then the output keeps its own,
    or a depthwise filter that now reads a stand-in channel could leave its activation dead or saturated.
    """
    assert norm.running_mean is not None and norm.running_var is not None
    found = _moments(args[0])
    variance, mean = (found if original is None else original).T
    scale = norm.weight / (norm.running_var + norm.eps).sqrt()
    norm.bias.add_((mean - norm.running_mean) * scale)
    norm.weight.copy_(scale * (variance + norm.eps).sqrt())
    norm.running_var.copy_(found[:, 0])
    norm.running_mean.copy_(found[:, 1])


def refit(model: nn.Module, original: nn.Module, lineage: dict[str, tuple[str, Tensor]], images: Tensor) -> None:
    """Refit `model` in place on a batch of training images. `lineage` says which channels each layer stands for."""
    seen: dict[str, Tensor] = {}  # in the original, by channel: a dense layer's outputs, or a BatchNorm's input moments
    missing: dict[Op, Tensor] = {}

    def remember(name: str, layer: nn.Module, args: tuple[Tensor], y: Tensor) -> None:
        if isinstance(layer, nn.Conv2d | nn.Linear):
            image, row, column = _positions(y.shape)
            sampled = y[image, :, row, column] if y.ndim == 4 else y[image]
            seen[name] = (sampled if layer.bias is None else sampled - layer.bias).T
        else:
            seen[name] = _moments(args[0])

    graph = trace(model, images[:1], training_outputs=True)
    with evaluating(original), evaluating(model), contextlib.ExitStack() as hooks:
        for name, _ in lineage.values():
            hooks.enter_context(original.get_submodule(name).register_forward_hook(partial(remember, name)))
        getattr(original, "training_outputs", original)(images)
        wanted = {layer: seen[name][channels] for layer, (name, channels) in lineage.items()}
        seen.clear()
        for op in graph.ops:
            if not (op.module and graph.editable(op)):
                continue
            if op.kind == "norm":
                if isinstance(op.module, nn.BatchNorm2d) and op.module.affine:
                    hooks.enter_context(op.module.register_forward_pre_hook(partial(_recentre, wanted.get(op.layer))))
            elif op.layer in wanted and op.inputs[0].layer != op.layer:  # a layer that pads for itself is left alone
                hook = partial(_repair, graph, op, wanted.pop(op.layer).T.contiguous(), missing)
                hooks.enter_context(op.module.register_forward_pre_hook(hook))
        getattr(model, "training_outputs", model)(images)
