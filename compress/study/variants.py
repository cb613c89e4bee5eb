"""Training a study's variants, fairly: from the same model, on the same batches, for the same number of epochs."""

import copy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

from torch import nn

from compress.card import card_of, example_for
from compress.console import hushed
from compress.measure.corpus import Corpus
from compress.methods import operate, reinitialised
from compress.methods.base import Options
from compress.methods.plan import Plan, apply_plan
from compress.store.results import BASELINE
from compress.study.network import name_classes
from compress.study.spec import ORIGINAL, Study, Variant, folder_name
from compress.study.stage import Stage, Trained, can_teach


def build(
    variant: Variant, model: nn.Module, corpus: Corpus | None = None, skipped: dict[str, str] | None = None
) -> nn.Module:
    """The variant of `model` that training starts from, refitted if there is data. `skipped` collects the reasons."""
    if not variant.methods:
        return reinitialised(model) if variant.from_scratch else copy.deepcopy(model)
    images = corpus.calibration(model) if corpus and not variant.from_scratch else None
    for method in variant.methods:
        surgery = operate(model, method, example_for(model), variant.options_for(method), images)
        model = surgery.model
        if skipped is not None:
            skipped |= surgery.skipped
    return model


def follow(plan: Plan, model: nn.Module, corpus: Corpus | None = None) -> nn.Module:
    return apply_plan(model, plan, example_for(model), corpus.calibration(model) if corpus else None)


def stage_options(variant: Variant) -> dict[str, object]:
    return variant.model_dump(include={"method", *Options.model_fields})


@dataclass
class Runner:
    study: Study
    corpus: Corpus
    folder: Path
    trust_code: bool = False
    runs: dict[str, list[Trained]] = field(default_factory=dict)  # for each variant, one for each seed
    originals: dict[str, Trained] = field(default_factory=dict)

    def _open(self, variant: Variant) -> nn.Module:
        network = self.study.network_for(variant)
        model = network.open(self.corpus.dataset, seed=self.study.seed, trust_code=self.trust_code)
        name_classes(model, self.corpus.dataset, retrain=True)
        return model

    def _parent(self, variant: Variant, model: nn.Module, seed: int) -> nn.Module:
        """The trained model that a variant inherits from."""
        study, recipe = self.study, self.study.recipe_for(variant, self.corpus.dataset.task)
        if variant.from_scratch:
            return model
        if study.from_scratch:  # the papers prune the baseline once it is trained
            return self.runs[BASELINE][seed - study.seed].model
        epochs = study.original_epochs
        if epochs is None:
            needed = card_of(model).trained != "all" and any(variant.methods for variant in study.variants)
            epochs = recipe.epochs if needed else 0
        if not epochs:
            return model
        shared = study.network_for(variant) == study.network_for(Variant(name=BASELINE))
        name = ORIGINAL if shared else f"{folder_name(variant.title)}.{ORIGINAL}"
        if name not in self.originals:
            common = study.recipe_for(Variant(name=BASELINE), self.corpus.dataset.task)
            stage = Stage(name, model, copy.deepcopy, common.model_copy(update={"epochs": epochs}), study.seed)
            self.originals[name] = stage.run(self.corpus, self.folder / name)
        return self.originals[name].model

    @cached_property
    def _models(self) -> list[tuple[Variant, nn.Module]]:
        return [(variant, self._open(variant)) for variant in self.study.entrants()]

    def rehearse(self) -> None:
        """Find a mistake in the last variant before the first has trained, and before anything is written."""
        for variant, model in self._models:
            self.study.recipe_for(variant, self.corpus.dataset.task)
            with hushed():
                build(variant, model)

    def train(self) -> None:
        for seed in range(self.study.seed, self.study.seed + self.study.seeds):
            for variant, model in self._models:
                parent = self._parent(variant, model, seed)
                recipe = self.study.recipe_for(variant, self.corpus.dataset.task)
                prepare = partial(build, variant, corpus=self.corpus)
                stage = Stage(variant.title, parent, prepare, recipe, seed, options=stage_options(variant))
                if self.study.distil and variant.methods and can_teach(parent, stage.options):
                    stage = replace(stage, teacher=parent)
                name = folder_name(variant.title)
                if seed > self.study.seed:
                    name, stage = f"{name}.seed{seed}", replace(stage, title=f"{variant.title}, seed {seed}")
                self.runs.setdefault(variant.title, []).append(stage.run(self.corpus, self.folder / name))
