"""Imitation of another model, which needs no labels and no knowledge of what the outputs mean."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Generator, Tensor, nn

from compress.card import Preprocess, card_of, preprocess_of
from compress.console import say
from compress.data.dataset import Sample
from compress.data.pixels import Pixels
from compress.errors import UserError
from compress.graph.copying import copy_model
from compress.models.probe import like_weights, run_once
from compress.outputs import leaves
from compress.tasks.agreement import Agreement, missed, points
from compress.tasks.base import BLOCKS, Forward, Scores, Task
from compress.tasks.recipes import Recipe

SCALE_IMAGES = 16
BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm
LEAST_ON_BATCH_STATISTICS = 70  # the original's agreement with itself, below which BatchNorm is frozen


def _set_modes(model: nn.Module, batch_statistics: bool) -> None:
    """In training mode, many detectors and segmenters return other outputs than those that are to be imitated."""
    for module in model.modules():
        module.training = batch_statistics and isinstance(module, BATCH_NORMS)


def _overwrites_saved_tensors(model: nn.Module, images: Tensor) -> bool:
    """A head that decodes only in eval mode was never meant for gradients, and often writes into a sigmoid's result."""
    _set_modes(model, batch_statistics=False)
    totals = [output.sum() for output in leaves(model(images.clone())) if output.requires_grad]
    if not totals:
        raise UserError(
            "No gradient reaches this model's outputs, so it cannot be trained. Look for frozen weights, and for "
            "torch.no_grad(), detach() or argmax() in its forward()."
        )
    try:
        torch.autograd.grad(
            totals, [weight for weight in model.parameters() if weight.requires_grad], allow_unused=True
        )
    except RuntimeError:
        return True
    return False


@contextlib.contextmanager
def unless_worse(model: nn.Module, agreement: Callable[[nn.Module], float]) -> Iterator[None]:
    """Undo the training in the block if it lowers agreement, as a few steps from an almost exact start can."""
    weights, before = copy.deepcopy(model.state_dict()), agreement(model)
    yield
    if (after := agreement(model)) < before:
        say(f"Training took the agreement from {before:.1f} to {after:.1f}, so the weights from before it are kept.")
        model.load_state_dict(weights)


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
        self.typical = typical[:SCALE_IMAGES]
        self._needs_copies: bool | None = None  # of what the backward pass reads; known from the first step
        self.agreement = Agreement(run_once(original, self.typical))

    @cached_property
    @torch.no_grad()
    def _on_batch_statistics(self) -> float:
        """It is low if the original was trained on other kinds of images, whose statistics its weights rely on."""
        twin = copy_model(self.original)
        _set_modes(twin, len(self.typical) > 1)
        return self.on_typical(twin(like_weights(twin, self.typical).clone()))

    def on_typical(self, outputs: Any) -> float:
        """The agreement of a model's outputs for `typical`."""
        return points(self.agreement.sums(outputs, run_once(self.original, self.typical)))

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
        frozen = card_of(model).trained != "none" and self._on_batch_statistics < LEAST_ON_BATCH_STATISTICS
        if self._needs_copies is None:
            self._needs_copies = _overwrites_saved_tensors(model, inputs[:1])
        _set_modes(model, len(inputs) > 1 and not frozen)
        copies = torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach().clone(), lambda saved: saved)
        with copies if self._needs_copies else contextlib.nullcontext():
            outputs = model(inputs)
        return missed(self.agreement.sums(outputs, teacher)).mean()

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
