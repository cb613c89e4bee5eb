from functools import partial

from compress.commands import options as o
from compress.commands.groups import ModelOptions, TrainingOptions
from compress.commands.output import emit


def train(
    model: o.Model,
    data: o.Data,
    teacher: o.Teacher = None,
    out: o.Out = None,
    *,
    network: ModelOptions,
    training: TrainingOptions,
    json: o.Json = False,
) -> None:
    """Train a model. Run again, it continues."""
    from compress.card import card_of
    from compress.graph.copying import copy_model
    from compress.report.tables import scores
    from compress.training import cluster
    from compress.workflows.single import train_model
    from compress.workflows.spec import folder_name
    from compress.workflows.survey import headline, totals

    corpus = network.corpus(model, data)
    start = network.open(model, corpus, training.seed)
    training_config = training.training_config(teacher=teacher, trust_code=network.trust_code)
    default = folder_name(f"{card_of(start).title}-{corpus.dataset.name}")
    with training.joined():
        out = cluster.on_first(partial(o.own_path, out, default))
        trained = train_model(start, copy_model, corpus, training_config, out)
    split, found, facts = corpus.dataset.held_out, corpus.score(trained.model), totals(trained.model)
    images = len(corpus.task(trained.model))
    facts |= found | {
        "data": corpus.dataset.name,
        "split": split,
        "images": images,
        "history": trained.training.history,
        "out": out,
    }
    emit(
        json,
        facts,
        headline(facts),
        scores(found, f"On {images:,} {split} images of {corpus.dataset.name}"),
        f"Saved to {out}",
    )
