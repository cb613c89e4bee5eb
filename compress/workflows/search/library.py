"""`compress.search`: the search on the user's own images, score and training loop."""

import math
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from compress import runtimes
from compress.card import IMITATE, card_of, default_preprocess, preprocess_of, update_card
from compress.data.batches import images_in
from compress.errors import UserError
from compress.files import validate
from compress.graph.copying import float_copy
from compress.graph.trace import example_like
from compress.measure.corpus import CALIBRATION_PIXELS, MOST_CALIBRATION
from compress.methods.edits.resize import reduced
from compress.models.probe import run_once
from compress.outputs import map_leaves
from compress.tasks import recipe_for, task_of
from compress.tasks.agreement import Agreement, points
from compress.tasks.base import Forward
from compress.tasks.imitate import SCALE_IMAGES
from compress.workflows.distil import distil
from compress.workflows.search.found import Found, found_by
from compress.workflows.search.goal import Goal
from compress.workflows.search.journal import Journal
from compress.workflows.search.meter import Meter
from compress.workflows.search.search import Search, check_reach
from compress.workflows.search.subject import Subject, outputs_for

HELD_APART = 5  # one image in this many is never trained on, if the search has to score by agreement
FEWEST_IMAGES = 10
QUANTISATION_IMAGES = 128
BATCH = 16
MOST_VALUES = 1 << 28  # of the images that are read from the loader: 1 GB


def _read(calibration: Iterable[Any], shape: tuple[int, ...], most: int) -> Tensor:
    batches, count = [], 0
    for batch in calibration:
        batches.append(images_in(batch, shape).cpu())
        if (count := count + len(batches[-1])) >= most:
            break
    if count < FEWEST_IMAGES:
        raise UserError(
            f"calibration holds {count} images, too few to judge a model by. Give at least {FEWEST_IMAGES}."
        )
    return torch.cat(batches)[:most]


@dataclass
class _Shuffled:
    images: Tensor

    def __len__(self) -> int:
        return math.ceil(len(self.images) / BATCH)

    def __iter__(self) -> Any:
        return (self.images[batch] for batch in torch.randperm(len(self.images)).tensor_split(len(self)))


@dataclass
class OwnSubject(Subject):
    """The user's functions get a copy on the device of the model that they gave, which takes their own batches."""

    original: nn.Module
    training: Tensor
    held: Tensor
    evaluate: Callable[[nn.Module], float] | None
    finetune: Callable[[nn.Module], object] | None
    epochs: int | None
    seed: int
    device: torch.device

    def __post_init__(self) -> None:
        self.metric = "score" if self.evaluate else "agreement"
        self.damage = task_of(self.original).damage
        self._agreement = Agreement(run_once(self.original, self.training[:SCALE_IMAGES]))

    def images(self) -> Tensor:
        most = min(MOST_CALIBRATION, max(BATCH, CALIBRATION_PIXELS // self.training[0, 0].numel()))
        return self.training[torch.randperm(len(self.training), generator=torch.Generator().manual_seed(0))[:most]]

    def calibration(self, model: nn.Module) -> Tensor:
        return reduced(self.images()[:QUANTISATION_IMAGES], preprocess_of(model).size)

    def val_images(self, model: nn.Module) -> Tensor:
        return reduced(self.held, preprocess_of(model).size)

    def score(self, model: nn.Module, forward: Forward) -> tuple[float, list[float]]:
        if self.evaluate is None:
            return points(self._agreement.sums(outputs_for(forward, self.val_images(model)), self.wanted)), []
        given = float_copy(model).to(self.device)
        if forward is not model:
            given.forward = lambda x: map_leaves(lambda leaf: torch.from_numpy(leaf).to(x), forward(x.detach().cpu()))
        returned = self.evaluate(given)
        try:
            score = float(returned)
        except (TypeError, ValueError, RuntimeError) as error:
            raise UserError(f"evaluate must return one score in points, not a {type(returned).__name__}.") from error
        return (score if math.isfinite(score) else -1e9), []

    def train(self, model: nn.Module, epochs: int, round_number: int, title: str, checkpoint: Path) -> None:
        if self.finetune:
            model.to(self.device).train()
            with torch.enable_grad():
                self.finetune(model)
            model.cpu().zero_grad()
        else:
            seed = 1000 * self.seed + round_number
            trained = distil(model, self.original, _Shuffled(self.training), epochs=epochs, seed=seed)
            model.load_state_dict(trained.state_dict())


@torch.inference_mode(False)
def search(
    model: nn.Module,
    example: Tensor,
    *,
    calibration: Iterable[Any],
    max_loss: float | None = None,
    speedup: float | None = None,
    max_ms: float | None = None,
    max_macs: float | None = None,
    evaluate: Callable[[nn.Module], float] | None = None,
    finetune: Callable[[nn.Module], object] | None = None,
    runtime: str | None = None,
    precision: str | None = None,
    threads: int = 1,
    epochs: int | None = None,
    seed: int = 0,
) -> Found:
    """The fastest copy of `model` that loses at most `max_loss` points, or the best one that meets a goal of speed.

    `calibration` is batches of preprocessed training images. `evaluate(model)` returns a score in points, where more
    is better, and `finetune(model)` trains in place. Without them, the score is agreement with `model` on images held
    apart from `calibration`, and each candidate is distilled on the rest for at most `epochs`.
    """
    goal = validate(
        Goal, {"max_loss": max_loss, "speedup": speedup, "max_ms": max_ms, "max_macs": max_macs}, "The goal"
    )
    runtime = runtime or runtimes.default_runtime()
    runtimes.check_settings([runtime], [precision or "fp32"], calibrated=True)
    runtimes.require(runtime, precision or "fp32")
    if finetune and epochs is not None:
        raise UserError("epochs is for the search's own distillation, and finetune decides its own. Drop one of them.")
    if max_loss is not None and card_of(model).trained == "none":
        raise UserError("This model's weights are random, so it has no accuracy to keep. Train it first.")
    original, (channels, height, width) = (
        float_copy(model),
        example_like(model, example).shape[-3:],
    )
    preprocess = card_of(model).preprocess or default_preprocess((height, width), channels)
    update_card(original, preprocess=preprocess.model_copy(update={"size": (height, width)}))
    most = MOST_CALIBRATION if finetune else MOST_VALUES // (channels * height * width)
    images = _read(calibration, (channels, height, width), max(most, FEWEST_IMAGES))
    held = torch.arange(len(images)) % HELD_APART == 0
    most_epochs = None if finetune else recipe_for(IMITATE, epochs=epochs).epochs
    device = next(model.parameters(), images).device
    subject = OwnSubject(original, images[~held], images[held], evaluate, finetune, most_epochs, seed, device)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        meter = Meter(subject, runtime, threads, Path(scratch))
        if max_loss is None:
            check_reach(goal, meter, precision or "fp32")
        finder = Search(
            subject, goal, meter, Journal(Path(scratch, "journal"), original), precision, epochs is not None
        )
        found = found_by(finder, finder.run())
    found.model.to(device)
    return found
