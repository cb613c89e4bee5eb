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
    precision: Annotated[
        str | None, Option(help="fp32 or int8. By default the one that a search chose, else fp32.")
    ] = None,
    original: Annotated[
        str | None, Option(metavar="MODEL", help="Score agreement with this model, not labels.")
    ] = None,
    *,
    network: ModelOptions,
    json: o.Json = False,
) -> None:
    """Score a model: top-1 and top-5, mAP, or agreement with an original."""
    from compress import runtimes
    from compress.card import card_of
    from compress.report.tables import scores
    from compress.store.folder import calibration_of
    from compress.workflows.evaluate import evaluate as score
    from compress.workflows.survey import headline

    runtimes.check_settings([runtime] if runtime else [], [precision] if precision else [], calibrated=True)
    corpus = network.corpus(model, data)
    opened = network.open(model, corpus, exports=True)
    reference = None if original is None else network.open_original(original, opened)
    precision = precision or card_of(opened).precision
    facts, found = score(
        opened, corpus, split, runtime, precision, original=reference, calibration=calibration_of(model)
    )
    title = "On {images:,} {split} images of {data}, with {runtime} in {precision}".format_map(facts)
    emit(json, facts | found, headline(facts), scores(found, title))
