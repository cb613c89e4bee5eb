"""Backward elimination: which input channels the dense layers can best do without, judged on data.

A layer y = Wx whose inputs have the covariance C loses |W[:, j]|² / C⁻¹[j, j] in squared error when channel j goes
and the others stand in for it by least squares. Hassibi and Stork, "Optimal Brain Surgeon", 1993, by whole columns.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from compress.graph.channels import Coupling, is_dense
from compress.graph.ops import Op
from compress.graph.trace import Graph, evaluating
from compress.methods.patches import POSITIONS

DAMPING = 1e-3  # relative to the mean variance of a layer's inputs
GATE_WEIGHT = 0.05  # of the error of a layer after a global pooling, where others read the same channels from the map
UPDATES = 128  # a wider group loses several channels between two updates
BATCH_PIXELS = 1 << 19


@dataclass(frozen=True)
class Moments:
    """Of one layer's input channels. The covariance is damped, and more so the fewer samples there were."""

    mean: Tensor
    covariance: Tensor


def readers(graph: Graph) -> list[Op]:
    """The layers in which every filter reads every channel."""
    return [op for op in graph.ops if is_dense(op) and op.attrs["groups"] == 1 and graph.editable(op)]


def input_moments(model: nn.Module, graph: Graph, images: Tensor) -> dict[str, Moments]:
    batches = images.split(max(1, BATCH_PIXELS // images[0, 0].numel()))
    counts: dict[str, int] = {}
    sums: dict[str, Tensor] = {}
    products: dict[str, Tensor] = {}
    generator = torch.Generator().manual_seed(0)

    def note(name: str, layer: nn.Module, args: tuple[Tensor]) -> None:
        x = args[0] if isinstance(layer, nn.Linear) else args[0].movedim(1, -1)
        x = x.reshape(-1, x.shape[-1]).float()
        x = x[torch.randperm(len(x), generator=generator)[: 1 + 2 * POSITIONS // len(batches)]]
        counts[name] = counts.get(name, 0) + len(x)
        sums[name] = sums.get(name, 0) + x.sum(dim=0).double().cpu()
        products[name] = products.get(name, 0) + (x.T @ x).double().cpu()

    hooks = [model.get_submodule(op.layer).register_forward_pre_hook(partial(note, op.layer)) for op in readers(graph)]
    try:
        with evaluating(model):
            for batch in batches:
                getattr(model, "training_outputs", model)(batch.clone())
    finally:
        for hook in hooks:
            hook.remove()
    found = {}
    for name, count in counts.items():
        mean = sums[name] / count
        covariance = products[name] / count - mean.outer(mean)
        variances = covariance.diagonal()
        variances += (DAMPING + 0.2 * len(mean) / count) * variances.mean().abs() + 1e-5 * mean.square() + 1e-12
        found[name] = Moments(mean, covariance)
    return found


def _by_input(layer: Any) -> Tensor:
    """A view of the weight, with the axes: input, output, and the kernel's."""
    return layer.weight if isinstance(layer, nn.ConvTranspose2d) else layer.weight.transpose(0, 1)


class _Reader:
    """One layer's regression on the channels of a group, as they are eliminated."""

    def __init__(self, op: Op, graph: Graph, moments: Moments, places: Tensor, importance: float) -> None:
        weight = _by_input(op.module).detach().double().cpu()
        weight = weight.reshape(*weight.shape[:2], -1)
        if (norm := graph.follower(op, "norm")) and len(norm.attrs["scale"]) == weight.shape[1]:
            weight = weight * norm.attrs["scale"].double().cpu()[:, None]
        weight = weight.flatten(1)
        variance = (moments.covariance @ weight * weight).sum()
        own = places >= 0
        self.places = places[own]  # of each channel's bundle in the group
        self.weight = weight[own] * (importance / (variance + 1e-30)).sqrt()
        self.inverse = torch.linalg.inv(moments.covariance)[own][:, own]

    def errors(self) -> Tensor:
        return self.weight.square().sum(dim=1) / self.inverse.diagonal().clamp(min=1e-30)

    def eliminate(self, places: Tensor) -> None:
        gone = torch.isin(self.places, places)
        update = torch.linalg.solve(self.inverse[gone][:, gone], self.inverse[gone]).T
        self.weight.addmm_(update, self.weight[gone], alpha=-1)
        self.inverse.addmm_(update, self.inverse[gone], alpha=-1)


def _errors_so_far(size: int, layers: list[_Reader]) -> np.ndarray:
    found, left, total = np.zeros(size), torch.ones(size, dtype=torch.bool), 0.0
    while left.any():
        errors = torch.zeros(size, dtype=torch.float64)
        for layer in layers:
            errors.index_add_(0, layer.places, layer.errors())
        least = errors.masked_fill(~left, torch.inf).topk(min(1 + size // UPDATES, int(left.sum())), largest=False)
        found[least.indices.numpy()] = total + (least.values + 1e-12).cumsum(0).numpy()
        total, left[least.indices] = found.max(), False
        for layer in layers:
            layer.eliminate(least.indices)
    return found


def elimination_errors(graph: Graph, coupling: Coupling, moments: dict[str, Moments]) -> np.ndarray:
    """For each bundle, the share of their variance that its readers have lost once it and all before it are gone."""
    errors = np.zeros(len(coupling.frozen))
    layers = [op for op in readers(graph) if op.layer in moments and op in coupling.layers]
    for group in coupling.groups:
        place_of = np.full(len(errors), -1)
        place_of[group] = np.arange(len(group))
        own = []
        for op in layers:
            places = torch.from_numpy(place_of[coupling.bundles[op.inputs[0]]])
            if len(places) == len(moments[op.layer].mean) and (places >= 0).any():
                own.append(_Reader(op, graph, moments[op.layer], places, GATE_WEIGHT if op in coupling.pooled else 1))
        errors[group] = _errors_so_far(len(group), own)
    return errors


def stand_in(layer: Any, moments: Moments, kept: tuple[int, ...]) -> Tensor:
    """Before `layer` loses the rest, let the `kept` ones do their work. Returns what the outputs' means lack."""
    weight, stays = _by_input(layer), list(kept)
    gone = sorted(set(range(len(weight))) - set(kept))
    covariance, lost = moments.covariance[stays], weight[gone].double().cpu().reshape(len(gone), -1)
    regression = torch.linalg.solve(covariance[:, stays], covariance[:, gone])
    weight[stays] += (regression @ lost).to(weight).view(len(stays), *weight.shape[1:])
    if isinstance(layer, nn.ConvTranspose2d):  # its outputs do not each see all taps, so no one bias makes up for them
        return weight.new_zeros(weight.shape[1])
    unexplained = moments.mean[gone] - moments.mean[stays] @ regression
    return (unexplained @ lost).view(weight.shape[1], -1).sum(dim=1).to(weight)
