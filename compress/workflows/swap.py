"""One change to one model, by a method or by a plan: previewed, saved as it is, or trained."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from compress.card import card_of
from compress.measure.corpus import Corpus
from compress.methods.plan import Plan
from compress.store.folder import save
from compress.workflows.network import prepare_to_train
from compress.workflows.single import TrainingConfig, train_model
from compress.workflows.spec import Variant, folder_name
from compress.workflows.survey import changes, totals
from compress.workflows.training_run import Trained
from compress.workflows.variants import build, follow, method_settings


@dataclass
class Swap:
    before: nn.Module
    change: Variant | Plan
    corpus: Corpus | None = None
    seed: int = 0
    skipped: dict[str, str] = field(default_factory=dict)  # by layer, why the method left it as it was

    def __post_init__(self) -> None:
        if self.corpus is None:
            return
        prepare_to_train(self.before, self.corpus, self.seed)
        if isinstance(self.change, Variant) and card_of(self.before).trained == "none":  # there is nothing to inherit
            self.change = self.change.model_copy(update={"from_scratch": True})

    @property
    def name(self) -> str:
        return self.change.title if isinstance(self.change, Variant) else "plan"

    @property
    def default_folder(self) -> str:
        return folder_name(f"{card_of(self.before).title}+{self.name}")

    def _apply(self, model: nn.Module, corpus: Corpus | None) -> nn.Module:
        torch.manual_seed(self.seed)
        if isinstance(self.change, Variant):
            return build(self.change, model, corpus, self.skipped)
        return follow(self.change, model, corpus)

    def preview(self) -> dict[str, Any]:
        after = self._apply(self.before, None)
        found = {"before": totals(self.before), "after": totals(after), "changes": changes(self.before, after)}
        return found | {"skipped": self.skipped}

    def save(self, out: Path) -> nn.Module:
        """Refitted if there is data, and not trained."""
        after = self._apply(self.before, self.corpus)
        save(after, out)
        return after

    def train(self, config: TrainingConfig, out: Path) -> Trained:
        assert self.corpus
        settings = method_settings(self.change) if isinstance(self.change, Variant) else self.change.model_dump()
        return train_model(
            self.before, lambda model: self._apply(model, self.corpus), self.corpus, config, out, settings
        )
