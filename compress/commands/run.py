from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from compress.commands import options as o
from compress.commands.output import emit


def run(
    study: Annotated[Path | None, Argument(help="A study file, in TOML. Options override it.")] = None,
    model: o.ModelOption = None,
    data: o.MaybeData = None,
    methods: Annotated[list[str] | None, Option(help="Such as ghost-pe,l1. By default all.")] = None,
    epochs: Annotated[int | None, Option(min=1, help="For each variant, and for the baseline beside them.")] = None,
    original_epochs: Annotated[
        int | None, Option(min=0, help="For the model they start from. By default --epochs.")
    ] = None,
    seeds: Annotated[int | None, Option(min=1, help="Train each variant this many times.")] = None,
    classes: o.Classes = None,
    size: o.Size = None,
    pretrained: o.Pretrained = None,
    weights: o.Weights = None,
    form: o.Form = None,
    width: o.Width = None,
    from_scratch: o.FromScratch = None,
    no_distil: o.NoDistil = False,
    recipe: o.Recipe = None,
    batch_size: o.BatchSize = None,
    lr: o.Rate = None,
    alpha: o.Alpha = None,
    seed: o.Seed = None,
    runtime: o.Runtimes = None,
    precision: o.Precisions = None,
    threads: o.Threads = None,
    seconds: o.Seconds = None,
    label: o.Label = None,
    out: Annotated[Path | None, Option(help="The run's folder. By default under runs/, named after the study.")] = None,
    trust_code: o.TrustCode = False,
    json: o.Json = False,
) -> None:
    """Train, swap, measure and report. Alone, a demo.

    Run again, it continues. `--data synthetic` is the detection demo.
    """
    from compress.files import validate
    from compress.study.demos import DEMOS
    from compress.study.run import REPORT, run_study
    from compress.study.spec import Study, folder_name, read_study
    from compress.training.process import tune_for_training

    if study:
        content, name = read_study(study), study.stem
    elif model is None and (data or "digits") in DEMOS:
        data = data or "digits"
        content, name = dict(DEMOS[data]), f"demo-{data}"
    else:
        content, name = (
            {"data": "digits"},
            "-".join(Path(part).resolve().name for part in (model, data or "digits") if part),
        )
    if methods:
        content.pop("variants", None)
        content["published"] = {
            k: v for k, v in content.get("published", {}).items() if k in ("baseline", *(o.split(methods) or ()))
        }
    content["training"] = content.get("training", {}) | o.recipe_changes(None, batch_size, lr, alpha)
    content |= o.given(
        model=model, classes=classes, size=size, pretrained=pretrained, weights=weights, form=form, width=width
    )
    content |= o.given(
        data=data, methods=o.split(methods), from_scratch=from_scratch, distil=False if no_distil else None
    )
    content |= o.given(recipe=recipe, epochs=epochs, original_epochs=original_epochs, seed=seed, seeds=seeds)
    content |= o.given(
        runtimes=o.split(runtime), precisions=o.split(precision), threads=threads, seconds=seconds, label=label
    )
    folder = out or o.RUNS / folder_name(name)
    tune_for_training()
    (section,) = run_study(validate(Study, content, study or "The study"), folder, trust_code=trust_code)
    page = folder / REPORT / "report.html"
    facts = section.data[0] | {"answer": section.answer, "out": folder, "report": page}
    emit(json, facts, *section.digest, f"The report is in {page}")
