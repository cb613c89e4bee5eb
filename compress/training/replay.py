"""Training steps as CUDA graphs. A small CNN's step is hundreds of kernels, which take longer to launch than to run."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from compress.card import card_of
from compress.models import MODELS

WARM_UP_STEPS = 3  # in which cuDNN chooses its algorithms, which it cannot do during a capture


def is_replayable(model: nn.Module) -> bool:
    """A graph repeats the kernels of one call. Only the built-in networks are known to launch the same ones in each."""
    source = card_of(model).source
    return source is not None and source.name in MODELS


@dataclass(frozen=True)
class _Capture:
    """A graph, and the tensors that it reads and writes."""

    graph: torch.cuda.CUDAGraph
    inputs: Tensor
    targets: Tensor
    loss: Tensor
    gradients: list[Tensor | None]


class Replayed:
    """Stands in for `backward`, which gives a batch's loss and leaves its gradients in `model`. Those must be unset."""

    def __init__(self, backward: Callable[[Tensor, Tensor], Tensor], model: nn.Module) -> None:
        self.backward, self.parameters = backward, list(model.parameters())
        self.stream = torch.cuda.Stream()
        self.calls: Counter[torch.Size] = Counter()
        self.captures: dict[torch.Size, _Capture] = {}

    def _warm_up(self, inputs: Tensor, targets: Tensor) -> Tensor:
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            loss = self.backward(inputs, targets)
        torch.cuda.current_stream().wait_stream(self.stream)
        return loss

    def _capture(self, inputs: Tensor, targets: Tensor) -> _Capture:
        graph, inputs, targets = torch.cuda.CUDAGraph(), inputs.clone(), targets.clone()
        # An epoch's batches have two sizes. Their graphs never run at once, so they share their memory.
        pool = next((capture.graph.pool() for capture in self.captures.values()), None)
        with torch.cuda.graph(graph, pool, self.stream):
            loss = self.backward(inputs, targets)
        return _Capture(graph, inputs, targets, loss, [parameter.grad for parameter in self.parameters])

    def __call__(self, inputs: Tensor, targets: Tensor) -> Tensor:
        self.calls[inputs.shape] += 1
        if self.calls[inputs.shape] <= WARM_UP_STEPS:
            return self._warm_up(inputs, targets)
        if inputs.shape not in self.captures:
            self.captures[inputs.shape] = self._capture(inputs, targets)
        capture = self.captures[inputs.shape]
        capture.inputs.copy_(inputs)
        capture.targets.copy_(targets)
        capture.graph.replay()
        for parameter, gradient in zip(self.parameters, capture.gradients, strict=True):
            parameter.grad = gradient
        return capture.loss.clone()
