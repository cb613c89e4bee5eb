"""A model's scores on one split, as a runtime computes them."""

from typing import Any

from torch import Tensor, nn

from compress import runtimes
from compress.card import card_of, example_for
from compress.console import say
from compress.measure.corpus import Corpus
from compress.runtimes.base import Compiled, Unsupported
from compress.runtimes.exported import ExportedModel
from compress.tasks.base import Scores
from compress.workflows.network import name_classes
from compress.workflows.survey import totals


def _compiled(
    model: nn.Module, corpus: Corpus, runtime: str | None, precision: str, calibration: Tensor | None
) -> Compiled | ExportedModel:
    if isinstance(model, ExportedModel):
        model.check(runtime, precision)
        return model
    images = None
    if precision == "int8":
        images = [corpus.quantisation_images(model) if calibration is None else calibration]
    try:
        return runtimes.compile(model, example_for(model), runtime, precision, calibration=images)
    except Unsupported as error:
        if runtime:
            raise
        say(f"{str(error).partition('. ')[0]}, so it is scored on onnxruntime.")
        return runtimes.compile(model, example_for(model), "onnxruntime", precision, calibration=images)


def evaluate(
    model: nn.Module,
    corpus: Corpus,
    split: str | None = None,
    runtime: str | None = None,
    precision: str = "fp32",
    *,
    original: nn.Module | None = None,
    calibration: Tensor | None = None,
) -> tuple[dict[str, Any], Scores]:
    """The conditions, and the scores.

    With an `original`, the score is agreement with it. int8 calibrates on the corpus, unless given `calibration`.
    """
    if original is not None:
        corpus.imitate(original)
    elif not corpus.imitates(model):
        name_classes(model, corpus.dataset, retrain=False)
        if card_of(model).trained != "all":
            say("This model is not trained on these classes, so expect the scores of chance.")
    else:
        say("No labels can score this model, so it is compared with itself in PyTorch. --original names another.")
    split = split or corpus.dataset.held_out
    task, compiled = corpus.task(model, split), _compiled(model, corpus, runtime, precision, calibration)
    conditions = {
        "data": corpus.dataset.name,
        "split": split,
        "images": len(task),
        "metric": task.metric,
        "runtime": compiled.runtime,
        "precision": compiled.precision,
    }
    with_fp32 = {"agreement": compiled.agreement._asdict() if compiled.agreement else None}
    return totals(model) | conditions | with_fp32, task.score(task.predict(compiled))
