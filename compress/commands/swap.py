from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from compress.commands import options as o
from compress.commands.groups import MethodOptions, ModelOptions, TimingOptions, TrainingOptions
from compress.commands.output import emit, emit_change
from compress.errors import UserError

SECONDS = 3.0


def _show_preview(preview: dict[str, Any], as_json: bool) -> None:
    from compress.report.table import Table, number

    layers = preview["changes"] | {name: f"skipped: {reason}" for name, reason in preview["skipped"].items()}
    records = [{"layer": name, "change": text} for name, text in layers.items()]
    counts = []
    for key, title in (("params", "params"), ("macs", "MACs")):
        before, after = (number(preview[side][key], per=1e6).text for side in ("before", "after"))
        counts.append(f"{title}: {before} M → {after} M")
    emit(as_json, preview["after"] | preview, Table.of("plan", "The swap would change", records), "; ".join(counts))


def swap(
    method: Annotated[
        str | None,
        Option(help="ghost, ghost-pe, ghost-pc, micro, l1, prune, width, resize or drop. Join several with +."),
    ] = None,
    plan: Annotated[
        Path | None, Option(metavar="FILE", help="Replay a search's plan.json, in place of --method.")
    ] = None,
    model: o.ModelOption = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Show what would change, and write nothing.")] = False,
    data: o.MaybeData = None,
    teacher: o.Teacher = None,
    runtime: o.Runtimes = None,
    precision: o.Precisions = None,
    out: o.Out = None,
    *,
    method_options: MethodOptions,
    network: ModelOptions,
    training: TrainingOptions,
    timing: TimingOptions,
    json: o.Json = False,
) -> None:
    """Make a model cheaper, and show it before and after.

    With --data, it also refits, trains and scores; --epochs 0 leaves out the training. Without labels, it
    learns from the original.
    """
    if (method is None) == (plan is None):
        raise UserError("Pass either --method, such as ghost-pe, or --plan.")
    if data is None and (idle := o.given(**asdict(training) | {"seed": None}, teacher=teacher)):
        raise UserError(f"--{min(idle).replace('_', '-')} is for training, which needs --data. Pass that too.")

    from compress.card import card_of
    from compress.files import validate
    from compress.methods import plan as plans
    from compress.store import versioned
    from compress.training import cluster
    from compress.workflows.single import before_and_after
    from compress.workflows.spec import Variant
    from compress.workflows.swap import Swap

    settings = method_options.settings()
    if plan and settings:
        raise UserError(f"A plan says what to do with each layer. Drop --{min(settings).replace('_', '-')}.")
    change: Variant | plans.Plan
    if plan:
        change = versioned.read(plan, plans.KIND, plans.Plan)
    else:
        change = validate(Variant, settings | {"method": method}, "The swap")
    timing_config = timing.bench(runtime, precision, data, seconds=SECONDS)
    corpus = network.corpus(model, data) if data else None
    work = Swap(network.open(model, corpus, training.seed), change, corpus, training.seed or 0)
    if dry_run:
        _show_preview(work.preview(), json)
        return
    after: Any
    if corpus and training.epochs != 0:
        with training.joined():
            out = cluster.on_first(partial(o.own_path, out, work.default_folder))
            after = work.train(training.training_config(teacher=teacher, trust_code=network.trust_code), out)
    else:
        out = o.free_path(out, work.default_folder)
        after = work.save(out)
    result = before_and_after(work.before, after, work.name, timing_config, corpus, out)
    remarks = []
    if work.skipped:
        remarks.append(f"{len(work.skipped)} of the chosen units were skipped: --dry-run says why.")
    if not corpus and card_of(after).trained == "none":
        remarks.append("The weights are random. For a model to use, start from trained weights or pass --data.")
    emit_change(json, result, {"out": out, "skipped": work.skipped}, [*remarks, f"Saved to {out}"])
