from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from compress.commands import options as o
from compress.commands.groups import ModelOptions, TimingOptions, TrainingOptions
from compress.commands.output import emit


def run(
    study: Annotated[Path | None, Argument(help="A study file, in TOML. Options override it.")] = None,
    model: o.ModelOption = None,
    data: o.MaybeData = None,
    methods: Annotated[list[str] | None, Option(help="Such as ghost-pe,l1. By default the papers' six.")] = None,
    original_epochs: Annotated[int | None, Option(min=0, help="Before the swap. By default --epochs.")] = None,
    seeds: Annotated[int | None, Option(min=1, help="Train each variant this many times.")] = None,
    from_scratch: o.FromScratch = None,
    runtime: o.Runtimes = None,
    precision: o.Precisions = None,
    out: Annotated[Path | None, Option(help="The run's folder. By default under runs/, named after the study.")] = None,
    *,
    network: ModelOptions,
    training: TrainingOptions,
    timing: TimingOptions,
    json: o.Json = False,
) -> None:
    """Train, swap, measure and report. Alone, a demo that ends with a search.

    Run again, it continues. `--data synthetic` is the detection demo.
    """
    from torch.distributed import is_torchelastic_launched

    from compress.data import is_named
    from compress.errors import UserError
    from compress.files import validate
    from compress.training.process import tune_for_training
    from compress.workflows.demos import DEFAULT, DEMOS, SEARCH, closing_search
    from compress.workflows.run import REPORT, run_study
    from compress.workflows.spec import Study, folder_name, only_methods, read_study

    searches = not (study or model or data or methods) and not is_torchelastic_launched()
    if study:
        content, name = read_study(study), study.stem
    elif not (model or data or is_named(DEFAULT)):
        raise UserError(
            f"The folder {DEFAULT} hides the demo's data of that name. Run the demo elsewhere, or pass --data."
        )
    elif model is None and (data or DEFAULT) in DEMOS and is_named(data or DEFAULT):
        data = data or DEFAULT
        content, name = dict(DEMOS[data]), f"demo-{data}"
    else:
        content, name = (
            {"data": "digits"},
            "-".join(Path(part).resolve().name for part in (model, data or "digits") if part),
        )
    if chosen := o.split(methods):
        content = only_methods(content, chosen)
    content["training"] = content.get("training", {}) | training.changes()
    content |= o.given(model=model, data=data, from_scratch=from_scratch, seeds=seeds)
    content |= o.given(epochs=training.epochs, original_epochs=original_epochs)
    content |= network.settings() | training.settings() | timing.settings(runtime, precision)
    folder = out or o.RUNS / folder_name(name)
    tune_for_training()
    checked = validate(Study, content, study or "The study")
    (section,) = run_study(checked, folder, trust_code=network.trust_code, device=training.device or "auto")
    page = folder / REPORT / "report.html"
    facts = section.data[0] | {
        "answer": section.answer,
        "recommendation": section.recommendation,
        "out": folder,
        "report": page,
    }
    closing = [f"The report is in {page}"]
    if searches:
        verdict = closing_search(checked, folder, training.device or "auto")
        facts["search"] = {"answer": verdict.sentence, "overall_gain": verdict.overall_facts(), "out": folder / SEARCH}
        closing.insert(0, f"A search went further, and saved its model in {folder / SEARCH}. {verdict.sentence}")
    emit(json, facts, *section.digest, *closing)
