from functools import partial
from typing import Annotated

from typer import Option

from compress.commands import options as o
from compress.commands.groups import ModelOptions, TimingOptions, TrainingOptions
from compress.commands.output import emit


def search(
    model: o.Model,
    data: o.Data,
    max_loss: Annotated[
        float | None, Option(help="The goal: the fastest model that loses at most these points.")
    ] = None,
    speedup: Annotated[float | None, Option(help="Or a speed-up, against the same runtime and precision.")] = None,
    max_ms: Annotated[float | None, Option(help="Or a latency to stay under.")] = None,
    max_macs: Annotated[float | None, Option(help="Or MACs to stay under: a count, or a share up to 1.")] = None,
    runtime: o.Runtime = None,
    precision: Annotated[str | None, Option(help="fp32 or int8. --max-loss chooses; otherwise fp32.")] = None,
    out: o.Out = None,
    *,
    network: ModelOptions,
    training: TrainingOptions,
    timing: TimingOptions,
    json: o.Json = False,
) -> None:
    """Find the fastest model that keeps the accuracy, or the most accurate one that is fast enough.

    It chooses the input size, the depth, the widths, the blocks and how long to fine-tune.
    Run again after an interruption, it continues.
    """
    from compress import runtimes
    from compress.card import card_of
    from compress.files import validate
    from compress.report.analysis import Analysis
    from compress.report.as_json import as_json
    from compress.report.table import Table, number
    from compress.workflows.search.found import PASSED
    from compress.workflows.search.goal import Goal
    from compress.workflows.search.on_data import search_on_data
    from compress.workflows.spec import folder_name

    goal = validate(Goal, o.given(max_loss=max_loss, speedup=speedup, max_ms=max_ms, max_macs=max_macs), "The goal")
    bench = timing.bench([runtime or runtimes.default_runtime()], [precision or "fp32"], data)
    corpus = network.corpus(model, data)
    original = network.open(model, corpus, training.seed)
    claim = partial(o.free_path, out, folder_name(f"{card_of(original).title}+plan"))
    config, device = training.training_config(), training.device or "auto"
    answer = search_on_data(original, corpus, goal, config, bench, claim, precision, device)
    found, verdict = answer.found, answer.verdict
    measured = as_json(Analysis(answer.result))
    before, after = measured.pop("models")
    facts = {
        "answer": verdict.sentence,
        "goal_met": verdict.met,
        "runtime": found.runtime,
        "precision": found.precision,
        "overall_gain": verdict.overall_facts(),
        "out": answer.out,
        "plan": found.plan.model_dump()["steps"],
        "passed": [other.facts() for other in found.passed],
        "before": before,
        "after": after,
    }
    rows = [
        {
            "model": each.name + " (chosen)" * (each is found),
            "changes": each.facts()["changes"],
            "epochs": str(each.epochs),
            "ms": number(each.ms).text,
            f"val {each.metric}": f"{each.score:.1f}",
        }
        for each in sorted((*found.passed, found), key=lambda each: -each.ms)
    ]
    others = f" The other trained models are in {answer.out / PASSED}." * (answer.out / PASSED).exists()
    saved = f"Saved to {answer.out}, with plan.json and frontier.png.{others}"
    emit(json, after | measured | facts, Table.of("passed", "On the way", rows), verdict.sentence, saved)
