"""Repair after a swap: each dense layer is fitted by ridge regression to what it gave out in the original model.

One pass of the changed model does it all. A hook refits each layer just before it runs, so every layer sees the
inputs that the repaired layers before it really produce.
"""

import contextlib
import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from compress.card import card_of
from compress.graph.channels import is_dense
from compress.graph.ops import Op
from compress.graph.residuals import find_residuals
from compress.graph.sharing import tied_layers
from compress.graph.trace import Graph, evaluating, trace
from compress.methods.edits import Remove
from compress.methods.patches import filters_of, patches, sample_outputs, sample_positions, set_filters

# For each layer that can be refitted, the original layer and the channels of it that it should reproduce.
Lineage = dict[str, tuple[str, Tensor]]

RIDGE = 0.01  # the pull towards the inherited weights, relative to the mean variance of a layer's inputs
LARGEST_MAP = 80_000_000  # numbers, over all images: a pass holds about three such maps at once, of 320 MB each


def own_lineage(graph: Graph) -> Lineage:
    """Before any edit: each dense layer stands for itself, as does the BatchNorm after a depthwise one."""
    tied = tied_layers(graph)
    return {
        op.layer: (op.layer, torch.arange(op.channels))
        for op in graph.ops
        if (is_dense(op) or (op.kind == "norm" and op.inputs[0].depthwise))
        and graph.editable(op)
        and op.layer not in tied
    }


def _ridge(x: Tensor, error: Tensor) -> Tensor:
    """For each group, the weights (inputs × outputs) that best turn `x` (samples × inputs) into `error`."""
    samples, inputs = x.shape[1:]
    wide = inputs > samples  # the dual form gives the same weights from the smaller matrix
    gram = (x @ x.mT if wide else x.mT @ x).double()
    diagonal = gram.diagonal(dim1=1, dim2=2)
    mean_square = diagonal.sum(dim=1).mean() / inputs
    diagonal += (RIDGE + inputs / samples) * mean_square + 1e-12  # few samples call for a stronger pull
    if wide:
        return x.mT @ torch.linalg.solve(gram, error.double()).to(x)
    return torch.linalg.solve(gram, (x.mT @ error).double()).to(x)


def add_intercept(layer: Any, norm: Op | None, intercept: Tensor) -> None:
    if layer.bias is not None:
        layer.bias.add_(intercept)
    elif norm and norm.module:
        norm.module.get_buffer("running_mean").sub_(intercept)


def _fit(op: Op, norm: Op | None, target: Tensor, layer: Any, inputs: Tensor) -> Tensor:
    """Returns what is still missing of `target`, which is without the original's bias. The intercept goes to this
    layer's bias, or to its BatchNorm's mean."""
    x, filters = patches(op, inputs), filters_of(op)
    error = target.view(len(target), len(x), -1).transpose(0, 1) - x @ filters.mT
    if error.square().mean() <= 1e-8 * target.square().mean():  # nothing before this layer has changed
        return torch.zeros_like(target)
    has_intercept = layer.bias is not None or norm is not None
    mean = x.mean(dim=1, keepdim=True) * has_intercept
    x -= mean
    change = _ridge(x, error)
    set_filters(op, filters + change.mT)
    intercept = (error.mean(dim=1, keepdim=True) - mean @ change).flatten()
    add_intercept(layer, norm, intercept)
    left = error - error.mean(dim=1, keepdim=True) * has_intercept - x @ change
    return left.transpose(0, 1).flatten(1)


def _before_scaling(wanted: Tensor, scale: Tensor) -> Tensor:
    silent = scale.abs() < 0.01 * scale.abs().median()  # it would take huge weights to be heard
    return torch.where(silent | (scale == 0), 0, wanted / scale)


def _repair(
    graph: Graph, op: Op, targets: dict[str, Tensor], missing: dict[Op, Tensor], layer: Any, args: tuple[Tensor]
) -> None:
    """A layer that ends a residual branch also makes up for what the shortcut is `missing`, so errors do not add up."""
    target = targets.pop(op.layer).T.contiguous()
    norm = graph.follower(op, "norm")
    if norm and not (op.axis == 1 and graph.editable(norm)):
        norm = None
    last, scale = norm or op, norm.attrs["scale"] if norm else torch.ones(())
    total = graph.follower(last, "add")
    for shortcut in total.inputs if total else ():
        if shortcut in missing and (shortcut.shape, shortcut.axis) == (last.shape, last.axis):
            target = target + _before_scaling(missing.pop(shortcut), scale)
    left = _fit(op, norm, target, layer, args[0]) * scale
    for result in (last, total):
        # Only an add will ask for it, and one that has broadcast this layer's output has other positions.
        if result and result.shape == last.shape and any(user.kind == "add" for user in result.users):
            missing[result] = left


def _moments(x: Tensor) -> Tensor:
    """Channels × (variance, mean)."""
    if x.numel() == x.shape[1]:
        return torch.stack([x.new_zeros(x.shape[1]), x.flatten()], dim=1)
    variance, mean = x.new_zeros(2, x.shape[1])
    nn.functional.batch_norm(x, mean, variance, training=True, momentum=1)  # many times faster than var_mean
    return torch.stack([variance * (1 - x.shape[1] / x.numel()), mean], dim=1)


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


def _run(model: nn.Module, images: Tensor) -> None:
    getattr(model, "training_outputs", model)(images.clone())  # a model may normalise its input in place


def _stand_ins(graph: Graph, removed: set[str]) -> dict[str, tuple[str, Tensor]]:
    """For each removed block, the last remaining layer to write what it added to, and that layer's BatchNorm scale."""
    found: dict[str, tuple[str, Tensor]] = {}
    ends: dict[Op, str] = {}
    for block in find_residuals(graph) if removed else ():
        if block.name not in removed or block.result.kind != "add" or block.result.axis != 1:
            continue
        last = max(block.source.inputs, key=lambda op: op.number) if block.source.kind == "add" else block.source
        if ends.get(block.source) in found:
            found[block.name] = found[ends[block.source]]
        elif last.kind == "norm" and last.inputs[0].kind == "conv" and last.shape == block.result.shape:
            found[block.name] = last.inputs[0].layer, last.attrs["scale"]
        ends[block.result] = block.name
    return found


def _targets(
    original: nn.Module, lineage: Lineage, stand_ins: dict[str, tuple[str, Tensor]], images: Tensor
) -> dict[str, Tensor]:
    """By channel, from the original: a dense layer's sampled outputs, or the moments of a BatchNorm's input.

    A layer that stands in for a removed block is asked for what that block added, too.
    """
    targets = {}

    def remember(name: str, channels: Tensor, layer: nn.Module, args: tuple[Tensor], output: Tensor) -> None:
        found = _moments(args[0]) if isinstance(layer, nn.BatchNorm2d) else sample_outputs(layer, output).T
        targets[name] = found[channels]

    def add_branch(name: str, scale: Tensor, _: nn.Module, args: tuple[Tensor], output: Tensor) -> None:
        branch = sample_positions((output - args[0]).movedim(1, -1))
        targets[name] = targets[name] + _before_scaling(branch, scale).T[lineage[name][1]]

    successors = {origin: name for name, (origin, _) in lineage.items()}
    with contextlib.ExitStack() as hooks:
        for name, (origin, channels) in lineage.items():
            hooks.enter_context(original.get_submodule(origin).register_forward_hook(partial(remember, name, channels)))
        for block, (origin, scale) in stand_ins.items():
            if origin in successors:
                hook = partial(add_branch, successors[origin], scale)
                hooks.enter_context(original.get_submodule(block).register_forward_hook(hook))
        _run(original, images)
    return targets


def refit(model: nn.Module, original: nn.Module, lineage: Lineage, images: Tensor) -> None:
    """Refit `model` in place on a batch of training images, or on as many of them as `LARGEST_MAP` allows."""
    graph = trace(model, images[:1], training_outputs=True)
    original_graph = trace(original, images[:1], training_outputs=True)
    both_models = *graph.ops, *original_graph.ops
    most = max(1, LARGEST_MAP // max(math.prod(op.shape) for op in both_models))
    if len(images) > most:  # spread over the batch, which may be sorted by class
        images = images[torch.linspace(0, len(images) - 1, most).round().long()]
    # A layer whose module does more, such as padding for itself, has other inputs or outputs than its hooks see.
    busy = {op.layer for op in graph.ops for source in op.inputs if source.layer == op.layer}
    tied = tied_layers(graph)
    missing: dict[Op, Tensor] = {}
    with evaluating(original), evaluating(model), contextlib.ExitStack() as hooks:
        plain = {op.layer for op in graph.ops if op.kind == "norm" or op.layer not in busy}
        stand_ins = _stand_ins(
            original_graph, {edit.layer for edit in card_of(model).edits if isinstance(edit, Remove)}
        )
        targets = _targets(original, {name: lineage[name] for name in lineage if name in plain}, stand_ins, images)
        for op in graph.ops:
            if op.module is None or not graph.editable(op) or op.layer in tied:
                continue
            if op.kind == "norm":
                if isinstance(op.module, nn.BatchNorm2d) and op.module.affine:
                    hooks.enter_context(op.module.register_forward_pre_hook(partial(_recentre, targets.get(op.layer))))
            elif op.layer in targets:
                hooks.enter_context(op.module.register_forward_pre_hook(partial(_repair, graph, op, targets, missing)))
        _run(model, images)
