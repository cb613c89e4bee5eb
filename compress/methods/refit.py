"""Repair after a swap: each dense layer is fitted by ridge regression to what it gave out in the original model.

One pass of the changed model does it all. A hook refits each layer just before it runs, so every layer sees the
inputs that the repaired layers before it really produce.
"""

import contextlib
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from compress.graph.ops import Op
from compress.graph.trace import evaluating, trace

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


def _fit(op: Op, norm: Op | None, target: Tensor, layer: nn.Conv2d | nn.Linear, args: tuple[Tensor]) -> None:
    """`target` is without the original's bias. The intercept goes to this layer's bias, or to its BatchNorm's mean."""
    x = _patches(op, args[0]).transpose(0, 1)
    weight = layer.weight.reshape(len(x), -1, x.shape[-1])
    error = target.view(len(target), len(x), -1).transpose(0, 1) - x @ weight.mT
    if error.square().mean() <= 1e-8 * target.square().mean():  # nothing before this layer has changed
        return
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


def _recentre(norm: nn.BatchNorm2d, args: tuple[Tensor]) -> None:
    """Adopt the moments of the new input without changing the function, so that training starts from this model."""
    assert norm.running_mean is not None and norm.running_var is not None
    variance, mean = torch.var_mean(args[0], dim=(0, 2, 3), correction=0)
    scale = norm.weight / (norm.running_var + norm.eps).sqrt()
    norm.bias.add_((mean - norm.running_mean) * scale)
    norm.weight.copy_(scale * (variance + norm.eps).sqrt())
    norm.running_mean.copy_(mean)
    norm.running_var.copy_(variance)


def refit(model: nn.Module, original: nn.Module, lineage: dict[str, tuple[str, Tensor]], images: Tensor) -> None:
    """Refit `model` in place on a batch of training images. `lineage` says which channels each layer stands for."""
    outputs: dict[str, Tensor] = {}

    def remember(name: str, layer: nn.Conv2d | nn.Linear, _: object, y: Tensor) -> None:
        image, row, column = _positions(y.shape)
        outputs[name] = (y[image, :, row, column] if y.ndim == 4 else y[image]) - (
            0 if layer.bias is None else layer.bias
        )

    graph = trace(model, images[:1], training_outputs=True)
    with evaluating(original), evaluating(model), contextlib.ExitStack() as hooks:
        for name, _ in lineage.values():
            hooks.enter_context(original.get_submodule(name).register_forward_hook(partial(remember, name)))
        getattr(original, "training_outputs", original)(images)
        for op in graph.ops:
            if not (op.module and graph.editable(op)):
                continue
            if op.layer in lineage and op.inputs[0].layer != op.layer:  # a layer that pads for itself is left alone
                name, channels = lineage[op.layer]
                hook = partial(_fit, op, graph.follower(op, "norm"), outputs[name][:, channels])
                hooks.enter_context(op.module.register_forward_pre_hook(hook))
            elif isinstance(op.module, nn.BatchNorm2d) and op.module.affine:
                hooks.enter_context(op.module.register_forward_pre_hook(_recentre))
        getattr(model, "training_outputs", model)(images)
