"""What the training loop and the scorer need from a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

from compress.card import Preprocess
from compress.console import progress
from compress.data.dataset import Sample
from compress.data.names import tidy
from compress.data.pixels import Pixels
from compress.graph.layout import layout_for
from compress.models.classes import classes_in
from compress.outputs import leaves
from compress.tasks.augment import Views, jitter, uniform
from compress.tasks.recipes import Recipe

Forward = Callable[[Tensor], Any]
Scores = dict[str, Any]
BLOCKS = 20
SHIFT = 1 / 8  # of a side: the 4 px that CIFAR's random crop moves a 32 px image by
BATCH_PIXELS = 1 << 18  # per batch when scoring


def relative_error(found: Tensor, wanted: Tensor) -> float:
    return float((found - wanted).square().sum() / wanted.square().sum().clamp(min=1e-30))


class Task(ABC):
    """The class says what a model's outputs mean. An instance holds decoded images and their labels."""

    name: ClassVar[str]  # in a model's card
    noun: ClassVar[str]  # in messages
    metric: ClassVar[str]  # the score that tables and plots lead with
    recipes: ClassVar[Mapping[str, Recipe]]
    default_model: ClassVar[str] = "mobilenet-v2"
    extra_channels: ClassVar[int] = 0  # of the output layer, after those of the classes
    has_heatmaps: ClassVar[bool] = False
    loss_growth: ClassVar = 2.5  # the loss grows with this power of the damage: small changes tip answers both ways
    round_gains: ClassVar = 0.75, 0.9  # of the divergence: what the search's second and third rounds tend to leave
    search_length: ClassVar = 1  # the most epochs for a model within a budget of points, as a multiple of the recipe's
    replayable: ClassVar[bool] = False  # whether its targets are one tensor, and its loss never waits for the GPU
    decode: ClassVar[Callable[[Any], Any] | None] = None  # work after the network that is worth timing

    @classmethod
    def class_count(cls, outputs: Any) -> int | None:
        """None if the outputs are not laid out as this task's, or it has no classes."""
        return classes_in(outputs, cls.name)

    @staticmethod
    @abstractmethod
    def damage(outputs: Any, wanted: Any) -> float:
        """The relative squared change from `wanted`, in what matters of the outputs. It needs no labels."""

    def __init__(self, samples: Sequence[Sample], classes: Sequence[str], preprocess: Preprocess, mirror: bool) -> None:
        self.pixels = Pixels.decode([sample.image for sample in samples], preprocess)
        self.classes, self.mirror = list(classes), mirror
        self.encode_labels(samples, {tidy(name): number for number, name in enumerate(classes)})

    def __len__(self) -> int:
        return len(self.pixels)

    @abstractmethod
    def encode_labels(self, samples: Sequence[Sample], numbers: dict[str, int]) -> None: ...

    def batch_size(self, recipe: Any) -> int:
        return recipe.batch_size

    def prime(self, model: nn.Module, recipe: Any) -> None:  # noqa: B027
        """Start an untrained output layer from what the labels say."""

    @abstractmethod
    def batch(
        self, indices: Tensor, recipe: Any, epoch: int, generator: Generator, device: torch.device
    ) -> tuple[Tensor, Any]:
        """Augmented inputs and their targets."""

    @abstractmethod
    def loss(self, model: nn.Module, inputs: Tensor, targets: Any, recipe: Any, teacher: Any) -> Tensor:
        """`teacher` is the output to distil from, if any."""

    def shifted(self, indices: Tensor, recipe: Recipe, generator: Generator, device: torch.device) -> Tensor:
        """Inputs under random shifts, zooms, mirrors and changes of colour."""
        canvases = self.pixels.take(indices, device)
        extent = torch.tensor(canvases.shape[:1:-1])
        centre = extent * (0.5 + uniform(generator, -SHIFT, SHIFT, len(indices), 2))
        scale = Views.random_scale(generator, len(indices), recipe.zoom, self.mirror)
        images = Views(self.pixels.preprocess.size, centre, scale).images(canvases)
        return self.pixels.normalise(jitter(images, recipe.jitter, generator))

    def interpret(self, outputs: Tensor) -> Tensor:
        """The little that scoring and prediction need of a batch's outputs."""
        return outputs

    def predict_batch(self, forward: Forward, inputs: Tensor, indices: Tensor) -> Tensor:
        (outputs,) = leaves(forward(inputs))
        return self.interpret(torch.as_tensor(outputs).float().cpu())

    def heatmaps(self, model: nn.Module) -> list[list[Tensor]]:
        """For each image, the maps that show where the model finds objects. Only if `has_heatmaps`."""
        return []

    @abstractmethod
    def score(self, predictions: Tensor) -> Scores:
        """Percentages, for the predictions on every image."""

    def headline(self, predictions: Tensor) -> float:
        """The metric alone, which may be quicker to work out."""
        return self.score(predictions)[self.metric]

    @abstractmethod
    def jackknife(self, predictions: Tensor) -> list[float]:
        """The metric with each of `BLOCKS` blocks of images left out, from which paired intervals are worked out."""

    @torch.no_grad()
    def predict(self, forward: Forward, indices: Tensor | None = None) -> Tensor:
        """For these images, or else for all."""
        height, width = self.pixels.preprocess.size
        indices = torch.arange(len(self)) if indices is None else indices
        batches = progress(indices.split(min(256, max(1, BATCH_PIXELS // (height * width)))), "Scoring")
        layout = torch.channels_last
        if isinstance(forward, nn.Module):
            layout = layout_for(forward, self.pixels.inputs(indices[:2]))
        parts = [
            self.predict_batch(forward, self.pixels.inputs(batch).contiguous(memory_format=layout), batch)
            for batch in batches
        ]
        rows = max(part.shape[1] for part in parts)  # a crowded batch may have more. Rows of zeros have no score.
        return torch.cat([F.pad(part, (0, 0, 0, rows - part.shape[1])) for part in parts])
