"""Training a study's variants, fairly: from the same model, on the same batches, for the same number of epochs."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

from torch import nn

from compress.card import card_of, example_for
from compress.console import hushed
from compress.errors import UserError
from compress.files import check_free
from compress.graph.copying import copy_model
from compress.measure.corpus import Corpus
from compress.methods import Options, apply_method, reinitialised
from compress.methods.plan import Plan, apply_plan
from compress.store.folder import fingerprint, load
from compress.store.results import BASELINE, ORIGINAL
from compress.training import cluster
from compress.training.settings import other_work
from compress.workflows.network import prepare_to_train
from compress.workflows.spec import DISTILLED, LABELS, Study, Variant, folder_name
from compress.workflows.training_run import (
    Trained,
    Training,
    TrainingRun,
    can_teach,
    keep_conventions,
    read_training,
    write_trained,
)


def build(
    variant: Variant, model: nn.Module, corpus: Corpus | None = None, skipped: dict[str, str] | None = None
) -> nn.Module:
    """The variant of `model` that training starts from, refitted if there is data. `skipped` collects the reasons."""
    if not variant.methods:
        return reinitialised(model) if variant.from_scratch else copy_model(model)
    images = corpus.calibration(model) if corpus and not variant.from_scratch else None
    for method in variant.methods:
        editor = apply_method(model, method, example_for(model), variant.options_for(method), images)
        model = editor.model
        if skipped is not None:
            skipped |= editor.skipped
    return model


def follow(plan: Plan, model: nn.Module, corpus: Corpus | None = None) -> nn.Module:
    return apply_plan(model, plan, example_for(model), corpus.calibration(model) if corpus else None)


def method_settings(variant: Variant) -> dict[str, object]:
    return variant.model_dump(include={"method", *Options.model_fields})


@dataclass
class Runner:
    study: Study
    corpus: Corpus
    folder: Path
    trust_code: bool = False
    runs: dict[str, list[Trained]] = field(default_factory=dict)  # for each variant, one for each seed
    finished: dict[str, Trained] = field(default_factory=dict)  # every training, by the name of its folder
    candidates: dict[str, Trained] = field(default_factory=dict)  # for the baseline
    checking: bool = False  # nothing is trained or written, and an unfinished training gives None
    _earliest: Training | None = None  # the first that the folder held, whose recipe all others follow

    def _open(self, variant: Variant) -> nn.Module:
        network = self.study.network_for(variant)
        model = network.open(self.corpus.dataset, seed=self.study.seed, trust_code=self.trust_code)
        prepare_to_train(model, self.corpus, self.study.seed)
        own = folder_name(variant.title)
        shared = (ORIGINAL, BASELINE, LABELS) if self.study.shares_network(variant) else ()
        trainings = {name: self._begun(name) for name in (*shared, f"{own}.{ORIGINAL}", own)}
        if begun := next((name for name, training in trainings.items() if training and training.settings), None):
            keep_conventions(model, self.corpus.dataset, self.folder / begun)
            self._earliest = self._earliest or trainings[begun]
        return model

    @cached_property
    def _models(self) -> list[tuple[Variant, nn.Module]]:
        return [(variant, self._open(variant)) for variant in self.study.entrants()]

    def _begun(self, name: str) -> Training | None:
        return read_training(self.folder / name)

    def _run(self, run: TrainingRun, name: str, own_settings: Iterable[str] = ()) -> Trained | None:
        if name in self.finished:
            return self.finished[name]
        run = run.as_begun(self._earliest, {*self.study.training, *own_settings})
        if self.checking:
            with cluster.agreed():
                trained = run.finished(self.corpus, self.folder / name)
        else:
            trained = run.run(self.corpus, self.folder / name)
        if trained:
            self.finished[name] = trained
        return trained

    def _parent(self, variant: Variant, model: nn.Module, seed: int) -> nn.Module | None:
        """The trained model that a variant inherits from."""
        study, recipe = self.study, self.study.recipe_for(variant, self.corpus.task_name)
        if variant.from_scratch or self.corpus.imitates(model):
            return model
        if study.from_scratch:  # the papers prune the baseline once it is trained
            trained = self.finished.get(self._name(BASELINE, seed))
            return trained.model if trained else None
        epochs = study.original_epochs
        if epochs is None:
            needed = card_of(model).trained != "all" and any(variant.methods for variant in study.variants)
            epochs = recipe.epochs if needed else 0
        if not epochs:
            return model
        name = ORIGINAL if study.shares_network(variant) else f"{folder_name(variant.title)}.{ORIGINAL}"
        common = study.recipe_for(Variant(name=BASELINE), self.corpus.task_name)
        trained = self._run(
            TrainingRun(name, model, copy_model, common.model_copy(update={"epochs": epochs}), study.seed), name
        )
        return trained.model if trained else None

    def _name(self, title: str, seed: int) -> str:
        return folder_name(title) + (f".seed{seed}" if seed > self.study.seed else "")

    def _training(self, variant: Variant, parent: nn.Module, seed: int) -> TrainingRun:
        title = variant.title + (f", seed {seed}" if seed > self.study.seed else "")
        recipe, options = self.study.recipe_for(variant, self.corpus.task_name), method_settings(variant)
        teacher = parent if self.study.distil and variant.methods and can_teach(parent, options) else None
        if self.corpus.imitates(parent):
            teacher = parent if self.study.shares_network(variant) else self.corpus.original
        return TrainingRun(title, parent, partial(build, variant, corpus=self.corpus), recipe, seed, teacher, options)

    def _best_candidate(self) -> str:
        """On val. Of equals the first, so that without val the baseline is trained just as the variants are."""
        validation = self.corpus.validation(self.candidates[ORIGINAL].model)
        if validation is None:
            return next(iter(self.candidates))
        scores = {name: validation.headline(validation.predict(each.model)) for name, each in self.candidates.items()}
        return max(scores, key=scores.__getitem__)

    def _copy(self, candidate: str, name: str) -> Trained | None:
        """A candidate, in the baseline's own folder."""
        chosen, path = self.candidates[candidate], self.folder / name
        training = chosen.training.model_copy(update={"copy_of": candidate})
        if not training.settings and LABELS in self.candidates:  # an original that was given trained has no record
            training = training.model_copy(update={"settings": self.candidates[LABELS].training.settings})
        copied = Trained(chosen.model, training, path)
        with cluster.agreed():
            if not (begun := self._begun(name)):
                check_free(path)
            elif fingerprint(load(path, self.candidates[ORIGINAL].model)) != fingerprint(chosen.model):
                raise other_work(path, f"other weights than those of {candidate}")
        if not begun and not self.checking:
            cluster.on_first(partial(write_trained, copied))
        return copied if begun or not self.checking else None

    def _first_baseline(self, run: TrainingRun) -> Trained | None:
        """The best on val of the original, of it trained on as the variants are, and of it trained on the labels.

        A teacher and the rate that goes with it help some models and hold others back, and more epochs can do harm.
        """
        original = self.finished.get(ORIGINAL) or Trained(run.parent, Training(settings={}, history=[]), self.folder)
        begun = self._begun(BASELINE)
        if begun and not begun.copy_of:  # a baseline that was begun on the labels, without candidates
            self.candidates = {ORIGINAL: original}
            return self._run(run, BASELINE)
        trainings = {LABELS: replace(run, title=LABELS)}
        if self.study.distil and (any(variant.methods for variant in self.study.variants) or self._begun(DISTILLED)):
            trainings = {DISTILLED: replace(run, title=DISTILLED, teacher=run.parent), **trainings}
        trained = {name: done for name, each in trainings.items() if (done := self._run(each, name))}
        if len(trained) < len(trainings):
            return None
        self.candidates = trained | {ORIGINAL: original}
        if begun and begun.copy_of not in self.candidates:
            raise other_work(self.folder / BASELINE, f"{begun.copy_of}, which this study does not train")
        return self._copy((begun and begun.copy_of) or cluster.on_first(self._best_candidate), BASELINE)

    def _baseline(self, run: TrainingRun) -> Trained | None:
        """Later seeds repeat the training that won for the first."""
        name = self._name(BASELINE, run.seed)
        if self.corpus.imitates(run.parent):  # nothing agrees with the original better than it does
            self.candidates = {ORIGINAL: Trained(run.parent, Training(settings={}, history=[]), self.folder)}
            return self._copy(ORIGINAL, name)
        if self.study.from_scratch or card_of(run.parent).trained != "all":
            return self._run(run, name)
        if name == BASELINE:
            return self._first_baseline(run)
        if BASELINE not in self.runs:
            return None
        winner = self.runs[BASELINE][0].training.copy_of
        if winner == ORIGINAL:
            return self._copy(ORIGINAL, name)
        return self._run(replace(run, teacher=run.parent if winner == DISTILLED else None), name)

    def _go_through(self) -> None:
        self.runs = {}
        for seed in range(self.study.seed, self.study.seed + self.study.seeds):
            for variant, model in self._models:
                name, parent = self._name(variant.title, seed), self._parent(variant, model, seed)
                if parent is None:
                    if self._begun(name):
                        raise other_work(self.folder / name, "other starting weights than this study would give it")
                    continue
                run = self._training(variant, parent, seed)
                trained = self._baseline(run) if variant.title == BASELINE else self._run(run, name, variant.training)
                if trained:
                    self.runs.setdefault(variant.title, []).append(trained)

    def rehearse(self) -> None:
        """Find a mistake in the last variant before the first has trained, and before anything is written."""
        for variant, model in self._models:
            if self.corpus.imitates(model) and (self.study.original_epochs or not self.study.distil):
                raise UserError("Without labels, a study can only distil. Drop --original-epochs and --no-distil.")
            self.study.recipe_for(variant, self.corpus.task_name)
            with hushed():
                build(variant, model)

    def check(self) -> None:
        """Refuse a folder in which any model holds other work."""
        self.checking = True
        try:
            self._go_through()
        finally:
            self.checking = False

    def train(self) -> None:
        self._go_through()
