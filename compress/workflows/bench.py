"""Models side by side: their counts, their latency on each runtime and, with data, their scores."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from compress.card import card_of, example_for, preprocess_of, set_card
from compress.data.batches import stack_batches
from compress.errors import UserError
from compress.files import check_free, validate
from compress.graph.copying import float_copy
from compress.measure.corpus import Corpus
from compress.measure.entries import describe
from compress.measure.latency import TimingConfig, result_of, time_models
from compress.models.classes import with_task
from compress.store import results
from compress.store.own_input import input_of
from compress.store.results import Result
from compress.workflows.network import name_classes


def measure(
    models: Mapping[str, nn.Module], timing: TimingConfig, corpus: Corpus | None, calibration: Tensor | None = None
) -> Result:
    entries, protocol = describe(models, corpus)
    return result_of(entries, time_models(models, timing, corpus, calibration=calibration), timing, protocol)


def _with_input(model: nn.Module, example: Tensor | None) -> nn.Module:
    """A copy whose card gives its input and its task. A model that was resized keeps its own size."""
    card, twin = card_of(model), float_copy(model)
    if example is None or any(edit.edit == "resize" for edit in card.edits):
        preprocess = preprocess_of(model)
    else:
        preprocess = input_of(twin, example, None, None) or preprocess_of(model)
    set_card(twin, with_task(card.model_copy(update={"preprocess": preprocess}), twin))
    return twin


def bench(
    models: Mapping[str, nn.Module],
    example: Tensor | None = None,
    *,
    calibration: Iterable[Any] | None = None,
    data: str | Path | None = None,
    out: str | Path | None = None,
    **timing: Any,
) -> Result:
    """Time the models in one interleaved measurement. The first is the baseline.

    `example` is a batch of inputs, by default one of the size on each model's record. int8 is calibrated on
    `calibration`, batches of preprocessed images, or else on `data`, which also scores the models. `out` is the JSON
    file for `compress report`. `timing` is runtimes, precisions, threads, seconds, label and avx2.
    """
    if not isinstance(models, Mapping) or not models:
        raise UserError('bench takes models by name, such as {"before": model, "after": small}.')
    batch = {} if example is None else {"batch": len(example)}
    config = validate(TimingConfig, batch | timing, "bench")
    config.check(calibrated=calibration is not None or data is not None)
    if out is not None:
        check_free(Path(out))
    copies = {name: _with_input(model, example) for name, model in models.items()}
    corpus, images = None if data is None else Corpus(data), None
    for model in copies.values():
        if corpus and card_of(model).trained == "all":
            name_classes(model, corpus.dataset, retrain=False)
    if calibration is not None and "int8" in config.precisions:
        first = next(iter(copies.values()))
        images = stack_batches(calibration, example_for(first))
    result = measure(copies, config, corpus, images)
    if out is not None:
        results.write(Path(out), result)
    return result
