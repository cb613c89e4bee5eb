"""What a search needs of the data: images, a score, and a way to train."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from compress.card import card_of, preprocess_of
from compress.data.resizing import letterbox_scale
from compress.errors import UserError
from compress.measure.corpus import Corpus
from compress.measure.entries import score_of
from compress.methods.edits.resize import takes_batches_of
from compress.methods.plan import Step
from compress.methods.resize import detector_size
from compress.store.results import METRICS
from compress.tasks.base import BATCH_PIXELS, Forward, Task
from compress.tasks.detect import Detect
from compress.training.checkpoint import Checkpoint
from compress.training.loop import Trainer
from compress.workflows.search.allowance import Judgement
from compress.workflows.search.teaching import accelerator, joined
from compress.workflows.single import TrainingConfig

FEWEST_VAL, ENOUGH_VAL = 10, 50  # images: for any budget, and for one of a point or less
LEAST_KEPT = 0.5  # of a resized model's divergence, once the jitter is taken off
DETECTOR_SCALES = (0.75, 0.625, 0.5)
DIVERGENCE_PIXELS = 1 << 24  # of the val images on which outputs are compared


@torch.no_grad()
def outputs_for(forward: Forward, images: Tensor) -> Any:
    """As tensors, in the model's own containers."""
    return joined([forward(batch.clone()) for batch in images.split(max(1, BATCH_PIXELS // images[0, 0].numel()))])


class Subject(ABC):
    original: nn.Module
    metric: str
    epochs: int | None  # the most that one model is trained for. None is one call of the user's own loop
    damage: Callable[[Any, Any], float]

    @abstractmethod
    def images(self) -> Tensor:
        """From training, at the original's size."""

    @abstractmethod
    def calibration(self, model: nn.Module) -> Tensor:
        """For int8, at the model's own size."""

    @abstractmethod
    def val_images(self, model: nn.Module) -> Tensor:
        """The same ones for every model, at its own size."""

    @abstractmethod
    def score(self, model: nn.Module, forward: Forward) -> tuple[float, list[float]]:
        """On val, with its jackknife if there is one. `forward` is the model, or what was compiled from it."""

    @abstractmethod
    def train(self, model: nn.Module, epochs: int, round_number: int, title: str, checkpoint: Path) -> None: ...

    def sizes_to_train(self) -> list[Step]:
        """Smaller inputs that only training can judge, the largest first."""
        return []

    @cached_property
    def wanted(self) -> Any:
        return outputs_for(self.original, self.val_images(self.original))

    @cached_property
    def _jitter(self) -> float:
        """The original's divergence from itself, when the images move by one pixel."""
        moved = nn.functional.pad(self.val_images(self.original), (1, 0, 1, 0), "replicate")[..., :-1, :-1]
        return self.damage(outputs_for(self.original, moved), self.wanted)

    def judge(self, model: nn.Module, forward: Forward | None = None) -> Judgement:
        score, jackknife = self.score(model, forward or model)
        if not takes_batches_of(model, self.original):  # so their outputs cannot be compared
            return Judgement(score=score, jackknife=jackknife, divergence=0)
        divergence = self.damage(outputs_for(forward or model, self.val_images(model)), self.wanted)
        if preprocess_of(model).size != preprocess_of(self.original).size:
            # It samples the images at other places, and so cannot follow the original's jitter. That costs no accuracy.
            divergence = max(divergence - self._jitter, LEAST_KEPT * divergence)
        return Judgement(score=score, jackknife=jackknife, divergence=divergence)


@dataclass
class CorpusSubject(Subject):
    """A data set. Its test split is never read."""

    original: nn.Module
    corpus: Corpus
    config: TrainingConfig

    def __post_init__(self) -> None:
        self.recipe = self.config.recipe_for(self.corpus)
        self.task = self.corpus.task(self.original, "train")
        self.metric, self.epochs, self.damage = METRICS[self.task.metric], self.recipe.epochs, self.task.damage

    def _val(self, model: nn.Module) -> Task:
        """A goal of speed can do without a val split."""
        return self.corpus.validation(model) or self.corpus.task(model, "train")

    def check_val(self, max_loss: float) -> None:
        """With labels, one image should not be worth more than twice the budget."""
        count = len(self.corpus.validation(self.original) or ())
        by_labels = 0 if self.corpus.imitates(self.original) else math.ceil(ENOUGH_VAL / max(1, max_loss))
        if count < (needed := max(FEWEST_VAL, by_labels)):
            raise UserError(
                f"The val split of {self.corpus.dataset.name} is too small to judge a loss by: it has {count} usable "
                f"images, and --max-loss {max_loss:g} needs {needed}. Add images, or search with --speedup."
            )

    def sizes_to_train(self) -> list[Step]:
        if card_of(self.original).task != "detect" or self.corpus.imitates(self.original):
            return []
        size = preprocess_of(self.original).size
        scales = {detector_size(size, scale): scale for scale in DETECTOR_SCALES}
        scales.pop(size, None)
        return [Step.model_validate({"layer": "", "method": "resize", "scale": scale}) for scale in scales.values()]

    def images(self) -> Tensor:
        return self.corpus.calibration(self.original)

    def calibration(self, model: nn.Module) -> Tensor:
        return self.corpus.quantisation_images(model)

    def val_images(self, model: nn.Module) -> Tensor:
        val = self._val(model)
        count = min(len(val), max(1, DIVERGENCE_PIXELS // math.prod(preprocess_of(self.original).size)))
        return val.pixels.inputs(torch.linspace(0, len(val) - 1, count).round().long()).contiguous()

    def score(self, model: nn.Module, forward: Forward) -> tuple[float, list[float]]:
        score = score_of(forward, self._val(model))
        return score.value, score.jackknife

    def _resized_task(self, detector: nn.Module) -> Task:
        task = self.corpus.task(detector, "train")
        assert isinstance(task, Detect)
        task.shrink_window(letterbox_scale(preprocess_of(self.original).size, preprocess_of(detector).size))
        return task

    def train(self, model: nn.Module, epochs: int, round_number: int, title: str, checkpoint: Path) -> None:
        recipe = self.recipe.model_copy(update={"epochs": epochs})
        seed = 1000 * self.config.seed + round_number
        task, teacher = self.task, self.original if self.config.distil else None
        if not takes_batches_of(model, self.original):
            task, teacher = self._resized_task(model), None
        accelerate = accelerator(epochs * len(task), self.calibration(self.original), self.damage)
        trainer = Trainer(model, task, recipe, seed=seed, teacher=teacher, inherited=True, accelerate=accelerate)
        trainer.fit(resume=Checkpoint(checkpoint, {}), title=title)
