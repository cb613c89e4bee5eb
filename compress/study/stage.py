"""One training job, from its starting weights to a model folder. Run again, it continues, or is found to be done."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from compress.card import Record, card_of, preprocess_of
from compress.errors import UserError
from compress.files import check_free, claimed, staged
from compress.measure.corpus import Corpus
from compress.store import folder, versioned
from compress.tasks.recipes import Recipe
from compress.training import cluster
from compress.training.checkpoint import Checkpoint, History, Settings, check_same
from compress.training.loop import Trainer

KIND, FILE = "compress-training", "training.json"


class Training(Record):
    """How a folder's weights came about."""

    settings: Settings
    history: History
    start: float | None = None  # the held-out score of inherited weights, before any training


@dataclass(frozen=True)
class Trained:
    model: nn.Module
    training: Training
    path: Path


def can_teach(parent: nn.Module, options: dict[str, Any]) -> bool:
    """Whether the model that these options make of `parent` has anything to learn from it."""
    return bool(options) and not options.get("from_scratch") and card_of(parent).trained == "all"


@dataclass(frozen=True)
class Stage:
    title: str
    parent: nn.Module  # left untouched
    prepare: Callable[[nn.Module], nn.Module]  # makes the model to train out of the parent
    recipe: Recipe
    seed: int = 0
    teacher: nn.Module | None = None
    options: dict[str, Any] = field(default_factory=dict)  # whatever else decides what `prepare` makes

    def _settings(self, corpus: Corpus) -> Settings:
        card = card_of(self.parent)
        return {
            "model": card.title,
            "form": card.source and card.source.form,
            "size": preprocess_of(self.parent).size,
            "starting weights": folder.fingerprint(self.parent),
            "data": corpus.fingerprint,
            "teacher": self.teacher and folder.fingerprint(self.teacher),
            "seed": self.seed,
            **self.options,
            **self.recipe.model_dump(),
        }

    def _train(self, corpus: Corpus, checkpoint: Checkpoint) -> tuple[nn.Module, Training]:
        train, validation = corpus.task(self.parent, "train"), corpus.validation(self.parent)
        held_out = corpus.task(self.parent)  # a damaged image is named now, and not after the last epoch
        torch.manual_seed(self.seed)
        model = self.prepare(self.parent)
        start = held_out.headline(held_out.predict(model)) if card_of(model).trained == "all" else None
        heir = self.teacher is self.parent and start is not None
        trainer = Trainer(model, train, self.recipe, seed=self.seed, teacher=self.teacher, heir=heir)
        history = trainer.fit(validation, checkpoint, self.title)
        return model, Training(settings=checkpoint.settings, history=history, start=start)

    def run(self, corpus: Corpus, path: Path) -> Trained:
        checkpoint = Checkpoint(path.resolve().with_name(f"{path.resolve().name}.checkpoint"), self._settings(corpus))
        if len(set(cluster.gather(((path / FILE).exists(), checkpoint.path.exists())))) > 1:
            raise UserError(f"The nodes see different files at {path}. Put --out on storage that they share.")
        if (path / FILE).exists():
            training = versioned.read(path / FILE, KIND, Training)
            check_same(training.settings, checkpoint.settings, path)
            return Trained(folder.load(path, self.parent), training, path)
        check_free(path)
        with claimed(path) if cluster.rank() == 0 else contextlib.nullcontext():
            model, training = self._train(corpus, checkpoint)
            if cluster.rank() == 0:
                with staged(path) as scratch:
                    folder.write(model, scratch)
                    versioned.write(scratch / FILE, KIND, training)
                checkpoint.path.unlink()
        cluster.gather(None)  # the others go on once the folder is there
        return Trained(model, training, path)
