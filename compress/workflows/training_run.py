"""One training job, from its starting weights to a model folder. Run again, it continues, or is found to be done."""

import contextlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import FiniteFloat
from torch import nn

from compress.card import Card, Preprocess, Record, card_of, preprocess_of, update_card
from compress.data.dataset import Dataset
from compress.errors import UserError
from compress.files import check_free, staged, validate
from compress.measure.corpus import Corpus
from compress.methods.edits.resize import takes_batches_of
from compress.store import folder, versioned
from compress.store.results import Percentage
from compress.tasks.base import Task
from compress.tasks.imitate import unless_worse
from compress.tasks.recipes import Recipe
from compress.training import cluster
from compress.training.checkpoint import Checkpoint, read_progress
from compress.training.loop import Trainer
from compress.training.optimiser import peak_rate
from compress.training.settings import (
    History,
    Settings,
    check_same,
    check_score_repeats,
    in_full,
    is_version_1,
    other_work,
)
from compress.workflows.code import code_fingerprint

KIND, FILE = "compress-training", "training.json"
RESAMPLING = ("stretch", "resize", "padding")  # the fields of `Preprocess` that no option sets


class Training(Record):
    """How a folder's weights came about."""

    migrations = (dict,)  # version 2 only adds settings and optional fields

    settings: Settings
    history: History
    start: Percentage | None = None  # the held-out score of inherited weights, before any training
    learning_rate: FiniteFloat | None = None  # at its peak
    copy_of: str | None = None  # for a study's baseline, the candidate that it was chosen as

    def facts(self) -> dict[str, Any]:
        """What a result keeps of it."""
        distilled = bool(self.settings.get("teacher")) if self.history else None
        return self.model_dump(include={"start", "history", "learning_rate"}) | {"distilled": distilled}


@dataclass(frozen=True)
class Trained:
    model: nn.Module
    training: Training
    path: Path


def checkpoint_path(path: Path) -> Path:
    return path.resolve().with_name(f"{path.resolve().name}.checkpoint")


def read_training(path: Path) -> Training | None:
    """The record of the work towards `path`, finished or not, if it has begun."""
    if (path / FILE).exists():
        return versioned.read(path / FILE, KIND, Training)
    if checkpoint_path(path).exists():
        return Training(**read_progress(checkpoint_path(path)).model_dump())
    return None


def write_trained(trained: Trained) -> None:
    with staged(trained.path) as scratch:
        folder.write(trained.model, scratch)
        versioned.write(scratch / FILE, KIND, trained.training)


def _recorded_class_order(training: Training, dataset: Dataset, path: Path) -> Any:
    if "class order" in training.settings:
        return training.settings["class order"]
    if (path / folder.CARD).exists():
        return versioned.read(path / folder.CARD, folder.KIND, Card).class_names
    in_folders = dataset.task == "classify" and isinstance(dataset.split("train")[0].image, Path)
    return sorted(dataset.classes) if in_folders else dataset.classes  # version 1 sorted numbered folders as text


def keep_conventions(model: nn.Module, dataset: Dataset, path: Path) -> None:
    """Work that has begun at `path` keeps its resampling, and the order of classes that its new head was given."""
    if (training := read_training(path)) is None:
        return
    recorded, card = in_full(training.settings), card_of(model)
    resampling = {name: recorded[name] for name in RESAMPLING}
    update_card(model, preprocess=validate(Preprocess, preprocess_of(model).model_dump() | resampling, path))
    order = validate(Card, {"class_names": _recorded_class_order(training, dataset, path)}, path).class_names
    if card.trained != "all" and order and set(order) == set(card.class_names or ()):
        update_card(model, class_names=order)


def can_teach(parent: nn.Module, options: dict[str, Any]) -> bool:
    """Whether the model that these options make of `parent` has anything to learn from it."""
    card, methods = card_of(parent), (step.get("method", "") for step in options.get("steps", [options]))
    if card.task == "detect" and any("resize" in method for method in methods):  # their maps would not line up
        return False
    return bool(options) and not options.get("from_scratch") and card.trained == "all"


def _tasks(corpus: Corpus, model: nn.Module) -> tuple[Task, Task | None, Task]:
    """Train, val and the held-out split, so that a damaged image is named now and not after the last epoch."""
    return corpus.task(model, "train"), corpus.validation(model), corpus.task(model)


@dataclass(frozen=True)
class TrainingRun:
    title: str
    parent: nn.Module  # left untouched
    prepare: Callable[[nn.Module], nn.Module]  # makes the model to train out of the parent
    recipe: Recipe
    seed: int = 0
    teacher: nn.Module | None = None
    options: dict[str, Any] = field(default_factory=dict)  # whatever else decides what `prepare` makes
    unrecorded: set[str] = field(default_factory=set)  # the recipe's settings that are newer than this work

    def as_begun(self, training: Training | None, named: Collection[str]) -> Self:
        """Work that began before a setting existed goes on without it, and its record never gains it. Work that
        began under another release's default keeps that.

        Settings that the user has `named` stand, so that such work is refused.
        """
        if not (training and training.settings):
            return self
        recorded = in_full(training.settings)
        later = (type(self.recipe).model_fields.keys() - training.settings.keys() - set(named)) & recorded.keys()
        kept = later | (set(self.recipe.kept_once_begun) - set(named))
        recipe = self.recipe.model_copy(update={name: recorded[name] for name in kept})
        return replace(self, recipe=recipe, unrecorded=later)

    def _settings(self, corpus: Corpus) -> Settings:
        card, preprocess = card_of(self.parent), preprocess_of(self.parent)
        return {
            "model": card.title,
            "form": card.source and card.source.form,
            "size": preprocess.size,
            "preprocessing": preprocess.model_dump(exclude={"size", *RESAMPLING}),
            **preprocess.model_dump(include=set(RESAMPLING)),
            "class order": card.class_names,
            "model code": code_fingerprint(self.parent),
            "starting weights": folder.fingerprint(self.parent),
            "data": corpus.listing,
            "pixels": corpus.fingerprint,
            "teacher": None if self.teacher is None else folder.fingerprint(self.teacher),
            "teacher code": None if self.teacher is None else code_fingerprint(self.teacher),
            "seed": self.seed,
            **self.options,
            **self.recipe.model_dump(exclude=self.unrecorded),
        }

    def _load(self, corpus: Corpus, path: Path, settings: Settings) -> Trained:
        training = versioned.read(path / FILE, KIND, Training)
        check_same(training.settings, settings, path)
        model = folder.load(path, self.parent)
        for name in ("task", "preprocess", "class_names"):
            if getattr(card_of(model), name) != getattr(card_of(self.parent), name):
                raise other_work(path, f"another {name} in its {folder.CARD}")
        update_card(model, source=card_of(self.parent).source)  # a stranger's card never names what is run
        if is_version_1(training.settings) and (validation := corpus.validation(model)):
            check_score_repeats(training.history, validation.headline(validation.predict(model)), path)
        if training.learning_rate is None and training.start is not None:
            rate = peak_rate(
                self.recipe, tuning=True, features=self.teacher is self.parent and self.recipe.features > 0
            )
            training = training.model_copy(update={"learning_rate": rate})
        return Trained(model, training, path)

    def finished(self, corpus: Corpus, path: Path) -> Trained | None:
        """The result, if `path` holds it already. Any other work there is refused, and nothing is written."""
        if (path / FILE).exists():
            return self._load(corpus, path, self._settings(corpus))
        check_free(path)
        if checkpoint_path(path).exists():
            Checkpoint(checkpoint_path(path), self._settings(corpus)).history()
        return None

    def _train(self, corpus: Corpus, path: Path) -> Trained:
        with cluster.agreed():
            checkpoint = Checkpoint(checkpoint_path(path), self._settings(corpus))
            train, validation, held_out = _tasks(corpus, self.parent)
            torch.manual_seed(self.seed)
            model = self.prepare(self.parent)
            if not takes_batches_of(model, self.parent):
                if self.teacher is not None:
                    raise UserError("A resized detector learns from labels alone. Give it boxes, and no --teacher.")
                train, validation, held_out = _tasks(corpus, model)
            start = held_out.headline(held_out.predict(model)) if card_of(model).trained == "all" else None
        inherited = self.teacher is self.parent and start is not None
        with contextlib.ExitStack() as guard:
            if validation and start is not None and corpus.imitates(model):
                guard.enter_context(unless_worse(model, lambda own: validation.headline(validation.predict(own))))
            trainer = Trainer(model, train, self.recipe, seed=self.seed, teacher=self.teacher, inherited=inherited)
            history = trainer.fit(validation, checkpoint, self.title)
        training = Training(settings=checkpoint.settings, history=history, start=start, learning_rate=trainer.rate)
        return Trained(model, training, path)

    def run(self, corpus: Corpus, path: Path) -> Trained:
        """The caller has claimed `path`, or a folder above it."""
        if len(set(cluster.gather(((path / FILE).exists(), checkpoint_path(path).exists())))) > 1:
            raise UserError(f"The nodes see different files at {path}. Put --out on storage that they share.")
        with cluster.agreed():
            trained = self.finished(corpus, path)
        if trained is None:
            trained = self._train(corpus, path)
            cluster.on_first(partial(write_trained, trained))
            cluster.on_first(checkpoint_path(path).unlink)
        return trained
