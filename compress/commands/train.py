import copy

from compress.commands import options as o
from compress.commands.output import emit


def train(
    model: o.Model,
    data: o.Data,
    classes: o.Classes = None,
    size: o.Size = None,
    pretrained: o.Pretrained = None,
    weights: o.Weights = None,
    form: o.Form = None,
    width: o.Width = None,
    recipe: o.Recipe = None,
    epochs: o.Epochs = None,
    batch_size: o.BatchSize = None,
    lr: o.Rate = None,
    alpha: o.Alpha = None,
    seed: o.Seed = None,
    teacher: o.Teacher = None,
    out: o.Out = None,
    trust_code: o.TrustCode = False,
    json: o.Json = False,
) -> None:
    """Train a model. Run again, it continues."""
    from compress.card import card_of
    from compress.measure.corpus import Corpus
    from compress.report.tables import scores
    from compress.study.single import teach
    from compress.study.spec import folder_name
    from compress.study.survey import headline, totals

    corpus = Corpus(data)
    network = {
        "classes": classes,
        "size": size,
        "pretrained": pretrained,
        "weights": weights,
        "form": form,
        "width": width,
    }
    start = o.open_model(corpus, trust_code, seed, model=model, **network)
    changes = o.recipe_changes(epochs, batch_size, lr, alpha)
    tuition = o.tuition_for(changes, recipe=recipe, seed=seed, teacher=teacher, trust_code=trust_code)
    out = out or o.free_path(None, folder_name(f"{card_of(start).title}-{corpus.dataset.name}"))
    trained = teach(start, copy.deepcopy, corpus, tuition, out)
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
