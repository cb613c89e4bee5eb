"""Imitation of another model, which needs no labels and no knowledge of what the outputs mean."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Generator, Tensor, nn

from compress.card import Preprocess, preprocess_of
from compress.data.dataset import Sample
from compress.data.pixels import Pixels
from compress.errors import UserError
from compress.models.probe import run_once
from compress.tasks.agreement import Agreement, missed, points
from compress.tasks.base import BLOCKS, Forward, Scores, Task
from compress.tasks.recipes import Recipe

SCALE_IMAGES = 16
BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm


class Imitate(Task):
    name, noun, metric = "imitate", "imitation", "agreement"
    recipes: ClassVar = {
        "default": Recipe(
            epochs=10,
            batch_size=16,
            optimiser="adamw",
            learning_rate=3e-3,
            tuning_rate=0.33,
            features=1.0,
            weight_decay=0.0,
            clip=5.0,
        )
    }

    def __init__(
        self,
        samples: Sequence[Sample],
        preprocess: Preprocess,
        mirror: bool,
        original: nn.Module,
        typical: Tensor,  # inputs of the original
    ) -> None:
        super().__init__(samples, (), preprocess, mirror)
        self.original, self.original_pixels = original, self.pixels
        if samples and preprocess_of(original) != preprocess:
            self.original_pixels = Pixels.decode([sample.image for sample in samples], preprocess_of(original))
        self.agreement = Agreement(run_once(original, typical[:SCALE_IMAGES]))

    @staticmethod
    def damage(outputs: Any, wanted: Any) -> float:
        return float(missed(Agreement(wanted).sums(outputs, wanted)).mean())

    def encode_labels(self, samples: Sequence[Sample], numbers: dict[str, int]) -> None:
        """It has none."""

    def batch(
        self, indices: Tensor, recipe: Recipe, epoch: int, generator: Generator, device: torch.device
    ) -> tuple[Tensor, None]:
        return self.shifted(indices, recipe, generator, device), None

    def loss(self, model: nn.Module, inputs: Tensor, targets: None, recipe: Recipe, teacher: Any) -> Tensor:
        # In training mode, many detectors and segmenters return other outputs than those that are to be imitated.
        for module in model.modules():
            module.training = isinstance(module, BATCH_NORMS) and len(inputs) > 1
        return missed(self.agreement.sums(model(inputs), teacher)).mean()

    def predict_batch(self, forward: Forward, inputs: Tensor, indices: Tensor) -> Tensor:
        wanted = run_once(self.original, self.original_pixels.inputs(indices).contiguous())
        return self.agreement.sums(forward(inputs), wanted).cpu()

    def score(self, predictions: Tensor) -> Scores:
        return {self.metric: points(predictions)}

    def jackknife(self, predictions: Tensor) -> list[float]:
        """Blocks are runs of neighbouring images, which may be the frames of one video."""
        images = torch.arange(len(self))
        blocks = images.tensor_split(min(BLOCKS, len(self)))
        return [points(predictions[~torch.isin(images, block)]) for block in blocks]

    def describe(self, predictions: Tensor, threshold: float) -> list[dict[str, Any]]:
        raise UserError("Only your own code knows what this model's outputs mean. Run it with compress.compile().")
