"""Training or changing one model, as `train`, `swap` and `search` do."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from compress.card import Record, card_of, preprocess_of
from compress.errors import UserError
from compress.measure.corpus import Corpus
from compress.measure.entries import describe
from compress.measure.latency import TimingConfig, result_of, time_models
from compress.store import results
from compress.store.results import BASELINE, Result
from compress.tasks import recipe_for
from compress.tasks.recipes import Recipe
from compress.training import cluster
from compress.workflows.network import Network, prepare_to_train
from compress.workflows.training_run import Trained, TrainingRun, can_teach, keep_conventions, read_training


class TrainingConfig(Record):
    """How one model is trained."""

    recipe: str = "default"
    changes: dict[str, Any] = {}  # to the recipe
    seed: int = 0
    teacher: str | None = None  # a model folder; by default, the trained model that is being changed
    distil: bool = True
    trust_code: bool = False

    def recipe_for(self, corpus: Corpus) -> Recipe:
        return recipe_for(corpus.task_name, self.recipe, **self.changes)

    def open_teacher(self, student: nn.Module) -> nn.Module | None:
        if self.teacher is None:
            return None
        teacher = Network(model=self.teacher).open(trust_code=self.trust_code)
        card, own = card_of(teacher), card_of(student)
        if card.trained != "all" or (card.task, card.class_names) != (own.task, own.class_names):
            raise UserError(f"The teacher {self.teacher} is not trained on these classes. Train it on this data first.")
        theirs, ours = preprocess_of(teacher), preprocess_of(student)
        if (theirs.size, theirs.mean, theirs.std) != (ours.size, ours.mean, ours.std):
            raise UserError(
                f"The teacher {self.teacher} takes another input size or normalisation. Use one that matches."
            )
        return teacher


def train_model(
    parent: nn.Module,
    prepare: Callable[[nn.Module], nn.Module],
    corpus: Corpus,
    training_config: TrainingConfig,
    out: Path,
    options: dict[str, Any] | None = None,
) -> Trained:
    """Train what `prepare` makes of `parent`. `options` describe that change, and are empty if there is none.

    The caller has claimed `out`.
    """
    if not corpus.imitates(parent) or training_config.teacher is None:
        prepare_to_train(parent, corpus, training_config.seed)
    keep_conventions(parent, corpus.dataset, out)
    teacher = training_config.open_teacher(parent)
    if corpus.imitates(parent):
        if not training_config.distil or not (options or teacher):
            raise UserError(
                f"{corpus.dataset.name} has no labels that this model can learn from, so it can only imitate another. "
                + ("Pass --teacher, or use `compress swap`." if training_config.distil else "Drop --no-distil.")
            )
        teacher = teacher or parent
        corpus.imitate(teacher)
    elif teacher is None and training_config.distil and can_teach(parent, options or {}):
        teacher = parent
    recipe = training_config.recipe_for(corpus)
    run = TrainingRun(out.name, parent, prepare, recipe, training_config.seed, teacher, options or {})
    with cluster.joined():
        return run.as_begun(read_training(out), training_config.changes).run(corpus, out)


def before_and_after(
    before: nn.Module,
    after: Trained | nn.Module,
    name: str,
    timing: TimingConfig,
    corpus: Corpus | None,
    out: Path | None,
) -> Result:
    """The two side by side. The result joins the model in `out`, unless a finished run has left one there."""
    known: dict[str, Any] = {}
    if isinstance(after, Trained):
        known, after = after.training.facts(), after.model
    models = {BASELINE: before, name: after}
    schedule = f"{name} trained to epoch {len(known['history'])}, and the baseline no further" if known else ""
    entries, protocol = describe(models, corpus, schedule, **known)
    result = result_of(entries, time_models(models, timing, corpus), timing, protocol)
    if out and not (out / results.FILE).exists():
        results.write(out / results.FILE, result)
    return result
