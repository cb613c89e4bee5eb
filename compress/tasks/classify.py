"""Classification."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

from compress.data.dataset import Sample
from compress.outputs import leaves
from compress.tasks import answers
from compress.tasks.base import BLOCKS, Scores, Task, relative_error
from compress.tasks.recipes import Recipe, Share

TEMPERATURE = 2.0
TEACHER_SHARE = 0.7
AUXILIARY_WEIGHT = 0.3  # GoogLeNet's


def _per_class(logits: Tensor) -> Tensor:
    """N × classes. A lone logit is the second class's against the first, so softmax then equals its sigmoid."""
    logits = logits.float().reshape(-1, 1) if logits.ndim < 2 else logits.float()
    return F.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits


def _main_and_auxiliary(outputs: Any) -> tuple[Tensor, list[Tensor]]:
    """In training, networks such as Inception return their logits first, and then those of earlier layers."""
    if isinstance(outputs, Tensor):
        return outputs, []
    if isinstance(outputs, Mapping):
        outputs = [outputs[key] for key in sorted(outputs, key=lambda key: key not in ("logits", "out"))]
    main, *others = outputs
    flat = [item for other in others for item in (other if isinstance(other, list | tuple) else [other])]
    # Anything of another shape is features, or a head for the classes that the model had before.
    return main, [item for item in flat if isinstance(item, Tensor) and item.shape == main.shape]


class ClassifyRecipe(Recipe):
    label_smoothing: Share = 0.0


class Classify(Task):
    name, noun, metric = "classify", "classification", "top1"
    replayable = True
    recipes: ClassVar = {
        "default": ClassifyRecipe(
            epochs=30,
            batch_size=64,
            optimiser="adamw",
            learning_rate=4e-3,
            tuning_rate=0.125,
            features=10.0,
            features_rate=4.0,
            weight_decay=0.05,
            clip=5.0,
            settling=40,
            zoom=(0.9, 1.3),
            label_smoothing=0.1,
        ),
        "paper": ClassifyRecipe(
            epochs=100, batch_size=128, optimiser="sgd", learning_rate=0.1, weight_decay=1e-4, milestones=(30, 60)
        ),
    }

    @staticmethod
    def damage(outputs: Any, wanted: Any) -> float:
        """Of the logits, relative to each other."""
        found, truth = (_per_class(leaves(each)[0]) for each in (outputs, wanted))
        return relative_error(found - found.mean(dim=1, keepdim=True), truth - truth.mean(dim=1, keepdim=True))

    def encode_labels(self, samples: Sequence[Sample], numbers: dict[str, int]) -> None:
        self.labels = torch.tensor([numbers.get(sample.label, -1) for sample in samples])

    def batch(
        self, indices: Tensor, recipe: Recipe, epoch: int, generator: Generator, device: torch.device
    ) -> tuple[Tensor, Tensor]:
        return self.shifted(indices, recipe, generator, device), self.labels[indices].to(device)

    def loss(
        self, model: nn.Module, inputs: Tensor, targets: Tensor, recipe: ClassifyRecipe, teacher: Tensor | None
    ) -> Tensor:
        def cross_entropy(logits: Tensor) -> Tensor:
            return F.cross_entropy(_per_class(logits), targets, label_smoothing=recipe.label_smoothing)

        main, auxiliary = _main_and_auxiliary(model(inputs))
        loss = cross_entropy(main)
        for logits in auxiliary:
            loss = loss + AUXILIARY_WEIGHT * cross_entropy(logits)
        if teacher is None:
            return loss
        learnt, taught = (F.log_softmax(_per_class(logits) / TEMPERATURE, dim=1) for logits in (main, *leaves(teacher)))
        divergence = F.kl_div(learnt, taught, reduction="batchmean", log_target=True)
        return loss.lerp(divergence * TEMPERATURE**2, TEACHER_SHARE)

    def interpret(self, outputs: Tensor) -> Tensor:
        """N × 5 × (probability, class), best first."""
        return torch.from_numpy(answers.ranked(outputs.float().numpy(force=True)))

    def score(self, predictions: Tensor) -> Scores:
        hits = (predictions[..., 1] == self.labels[:, None]).double()
        return {"top1": 100 * hits[:, 0].mean().item(), "top5": 100 * hits.sum(dim=1).mean().item()}

    def jackknife(self, predictions: Tensor) -> list[float]:
        hits, block = (predictions[:, 0, 1] == self.labels).double(), torch.arange(len(self)) % BLOCKS
        return [100 * hits[block != number].mean().item() for number in block.unique()]
