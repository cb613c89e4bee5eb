"""The model that a student learns from."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from compress.graph.copying import copy_model
from compress.outputs import map_leaves
from compress.training.features import Tapped
from compress.training.on_device import OnDevice

# From a model and one input to a faster function of batches like it, which returns arrays. None if there is none.
Accelerate = Callable[[nn.Module, Tensor], Callable[[Tensor], Any] | None]


class Teacher:
    def __init__(self, model: nn.Module, device: torch.device, taps: list[str], accelerate: Accelerate | None) -> None:
        self.model = model
        self._tapped = OnDevice(Tapped(copy_model(model), taps).eval(), device)
        self._accelerate = accelerate if device.type == "cpu" else None
        self._compiled: dict[torch.Size, Callable[[Tensor], Any] | None] = {}

    def __call__(self, inputs: Tensor) -> tuple[Any, list[Tensor]]:
        """Its outputs, and the inputs of the tapped layers."""
        shape = inputs.shape[1:]
        if self._accelerate and shape not in self._compiled:
            with torch.random.fork_rng(devices=[]):  # a resumed run compiles at another step than an unbroken one
                self._compiled[shape] = self._accelerate(self._tapped.model, inputs[:1])
        if compiled := self._compiled.get(shape):
            return map_leaves(torch.from_numpy, compiled(inputs))
        return self._tapped.infer(inputs)
