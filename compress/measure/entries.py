"""A model's counts and scores, as the records of a result file."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from torch import Tensor, nn

from compress.card import card_of, preprocess_of
from compress.console import say
from compress.measure.corpus import Corpus
from compress.runtimes.exported import counts_of
from compress.store.folder import fingerprint
from compress.store.results import Entry, Protocol, Run, Score
from compress.tasks.base import Forward, Task


def entry_for(name: str, model: nn.Module, **known: Any) -> Entry:
    card, counts = card_of(model), counts_of(model)
    if counts.uncounted:
        say(f"The MACs of {name} leave out operators that the counter has no rule for: {', '.join(counts.uncounted)}.")
    return Entry(
        name=name,
        source=PurePath(card.source.name).name if card.source else "model",
        form=card.source.form if card.source else None,
        methods=card.methods,
        size=preprocess_of(model).size,
        fingerprint=fingerprint(model),
        params=counts.params,
        macs=counts.macs,
        conventions=counts.conventions,
        **known,
    )


def _jackknife(task: Task, predictions: Tensor) -> list[float]:
    return [round(value, 3) for value in task.jackknife(predictions)]


def score_of(forward: Forward, task: Task) -> Score:
    predictions = task.predict(forward)
    return Score(value=task.headline(predictions), jackknife=_jackknife(task, predictions))


def run_for(model: nn.Module, corpus: Corpus, seed: int = 0, **known: Any) -> Run:
    """Scored in PyTorch, on the held-out split and on val."""
    task, validation = corpus.task(model), corpus.validation(model)
    predictions = task.predict(model)
    val = score_of(model, validation) if validation else None
    return Run(seed=seed, scores=task.score(predictions), jackknife=_jackknife(task, predictions), val=val, **known)


def protocol_for(model: nn.Module, corpus: Corpus, schedule: str = "") -> Protocol:
    task, dataset = corpus.task(model), corpus.dataset
    return Protocol(
        data=dataset.name,
        split=dataset.held_out,
        images=len(task),
        metric=task.metric,
        schedule=schedule,
        fingerprint=corpus.fingerprint,
    )


def describe(
    models: Mapping[str, nn.Module], corpus: Corpus | None, schedule: str = "", **known: Any
) -> tuple[list[Entry], Protocol | None]:
    """Trained models are scored if there is data. `known` is what else is known of the last one's training."""
    entries, protocol = [], None
    for place, (name, model) in enumerate(models.items(), start=1):
        runs = []
        if corpus and corpus.can_score(model):
            runs = [run_for(model, corpus, **known if place == len(models) else {})]
            protocol = protocol_for(model, corpus, schedule)
        entries.append(entry_for(name, model, runs=runs))
    return entries, protocol
