from typing import Annotated

from typer import Option

from compress.commands import options as o
from compress.commands.groups import ModelOptions
from compress.commands.output import emit


def evaluate(
    model: o.Model,
    data: o.Data,
    split: Annotated[str | None, Option(help="train, val or test. By default test, else val.")] = None,
    runtime: o.Runtime = None,
    precision: o.Precision = "fp32",
    *,
    network: ModelOptions,
    json: o.Json = False,
) -> None:
    """Score a model: top-1 and top-5, or mAP."""
    from compress import runtimes
    from compress.card import card_of, example_for
    from compress.console import say
    from compress.measure.corpus import Corpus
    from compress.report.tables import scores
    from compress.runtimes.base import Unsupported
    from compress.workflows.network import name_classes
    from compress.workflows.survey import headline, totals

    runtimes.check_settings([runtime] if runtime else [], [precision], calibrated=True)
    corpus = Corpus(data)
    opened = network.open(model, corpus)
    name_classes(opened, corpus.dataset, retrain=False)
    if card_of(opened).trained != "all":
        say("This model is not trained on these classes, so expect the scores of chance.")
    split = split or corpus.dataset.held_out
    task, images = corpus.task(opened, split), [corpus.quantisation_images(opened)] if precision == "int8" else None
    try:
        compiled = runtimes.compile(opened, example_for(opened), runtime, precision, calibration=images)
    except Unsupported as error:
        if runtime:
            raise
        say(f"{str(error).partition('. ')[0]}, so it is scored on onnxruntime.")
        compiled = runtimes.compile(opened, example_for(opened), "onnxruntime", precision, calibration=images)
    found, name = task.score(task.predict(compiled)), corpus.dataset.name
    facts = totals(opened) | found | {"data": name, "split": split, "images": len(task)}
    facts |= {"runtime": compiled.runtime, "precision": compiled.precision}
    facts["agreement"] = compiled.agreement._asdict() if compiled.agreement else None
    title = f"On {len(task):,} {split} images of {name}, with {compiled.runtime} in {compiled.precision}"
    emit(json, facts, headline(facts), scores(found, title))
