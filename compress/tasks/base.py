"""What the training loop and the scorer need from a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

from compress.card import Preprocess
from compress.console import progress
from compress.data.dataset import Sample
from compress.data.names import tidy
from compress.data.pixels import Pixels
from compress.graph.layout import layout_for
from compress.tasks.recipes import Recipe

Forward = Callable[[Tensor], Any]
Scores = dict[str, Any]
BLOCKS = 20
THRESHOLD = 0.3  # the least score of a detection that is shown
BATCH_PIXELS = 1 << 18  # per batch when scoring


class Task(ABC):
    """Decoded images with their labels, and the batches, loss and scores that go with them."""

    metric: str  # the score that tables and plots lead with

    def __init__(self, samples: Sequence[Sample], classes: Sequence[str], preprocess: Preprocess, mirror: bool) -> None:
        self.pixels = Pixels.decode([sample.image for sample in samples], preprocess)
        self.classes, self.mirror = list(classes), mirror
        self.encode_labels(samples, {tidy(name): number for number, name in enumerate(classes)})

    def __len__(self) -> int:
        return len(self.pixels)

    @abstractmethod
    def encode_labels(self, samples: Sequence[Sample], numbers: dict[str, int]) -> None: ...

    @abstractmethod
    def batch(
        self, indices: Tensor, recipe: Recipe, epoch: int, generator: Generator, device: torch.device
    ) -> tuple[Tensor, Any]:
        """Augmented inputs and their targets."""

    @abstractmethod
    def loss(self, model: nn.Module, inputs: Tensor, targets: Any, recipe: Recipe, teacher: Tensor | None) -> Tensor:
        """`teacher` is the output to distil from, if any."""

    @abstractmethod
    def interpret(self, outputs: Tensor) -> Tensor:
        """The little that scoring and prediction need of a batch's outputs."""

    @abstractmethod
    def score(self, predictions: Tensor) -> Scores:
        """Percentages, for the predictions on every image."""

    def headline(self, predictions: Tensor) -> float:
        """The metric alone, which may be quicker to work out."""
        return self.score(predictions)[self.metric]

    @abstractmethod
    def jackknife(self, predictions: Tensor) -> list[float]:
        """The metric with each of `BLOCKS` blocks of images left out, from which paired intervals are worked out."""

    @abstractmethod
    def describe(self, predictions: Tensor, threshold: float) -> list[dict[str, Any]]:
        """Each image's predictions, ready for JSON."""

    @torch.no_grad()
    def predict(self, forward: Forward, indices: Tensor | None = None) -> Tensor:
        """For these images, or else for all."""
        height, width = self.pixels.preprocess.size
        indices = torch.arange(len(self)) if indices is None else indices
        batches = progress(indices.split(min(256, max(1, BATCH_PIXELS // (height * width)))), "Scoring")
        layout = torch.channels_last
        if isinstance(forward, nn.Module):
            layout = layout_for(forward, self.pixels.inputs(indices[:2]))
        inputs = (self.pixels.inputs(batch).contiguous(memory_format=layout) for batch in batches)
        outputs = (torch.as_tensor(forward(images)) for images in inputs)
        parts = [self.interpret(output.float().cpu()) for output in outputs]
        rows = max(part.shape[1] for part in parts)  # a crowded batch may have more. Rows of zeros have no score.
        return torch.cat([F.pad(part, (0, 0, 0, rows - part.shape[1])) for part in parts])
