"""How a model runs while it trains: its device, the order of its maps in memory, and on a CPU its faster layers."""

import contextlib
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from compress.card import example_for
from compress.graph.layout import lay_out


class OnDevice:
    """Moves `model` to `device`, in place."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.model, self.device, self.layers = model.to(device), device, None
        if device.type == "cpu" and sys.platform == "linux" and find_spec("halide"):
            from compress.training.fast.layers import FastLayers

            self.layers = FastLayers(model)
        with self.fast():
            self.layout = lay_out(model, example_for(model, 2).to(device))
        if self.layout != torch.channels_last:  # which is all that the kernels give out
            self.layers = None

    @contextlib.contextmanager
    def fast(self) -> Iterator[None]:
        with self.layers.installed() if self.layers else contextlib.nullcontext():
            yield

    def arrange(self, inputs: Tensor) -> Tensor:
        """A copy, because a model may normalise its input in place."""
        return inputs.to(self.device, memory_format=self.layout, copy=True)

    @torch.no_grad()
    def infer(self, inputs: Tensor) -> Any:
        with self.fast():
            return self.model(self.arrange(inputs))
