from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from compress.commands import options as o
from compress.commands.groups import ModelOptions, TimingOptions, TrainingOptions
from compress.commands.output import emit, emit_change
from compress.errors import UserError

if TYPE_CHECKING:
    from torch import nn

SECONDS = 5.0


def _preview(before: "nn.Module", after: "nn.Module", skipped: dict[str, str], as_json: bool) -> None:
    from compress.report.table import Table, number
    from compress.workflows.survey import changes, totals

    done, old, new = changes(before, after), totals(before), totals(after)
    layers = done | {name: f"skipped: {reason}" for name, reason in skipped.items()}
    table = Table.of(
        "plan", "The swap would change", [{"layer": name, "change": text} for name, text in layers.items()]
    )
    counts = [
        f"{key}: {number(old[key], per=1e6).text} M → {number(new[key], per=1e6).text} M" for key in ("params", "macs")
    ]
    emit(
        as_json,
        new | {"before": old, "after": new, "changes": done, "skipped": skipped},
        table,
        "; ".join(counts).replace("macs", "MACs"),
    )


def swap(
    method: Annotated[
        str | None, Option(help="ghost, ghost-pe, ghost-pc, micro, l1 or width. Join several with +.")
    ] = None,
    plan: Annotated[
        Path | None, Option(metavar="FILE", help="Replay a search's plan.json, in place of --method.")
    ] = None,
    model: o.ModelOption = None,
    layers: Annotated[list[str] | None, Option(help="auto (the default), expand, project, all or name globs.")] = None,
    macs: Annotated[
        float | None, Option(help="l1 and width: the share of MACs to keep. By default ghost-pe's.")
    ] = None,
    cheap_kernel: Annotated[int | None, Option(help="Ghost blocks: 1 (the default), 3 or 5.")] = None,
    gate_offset: Annotated[float | None, Option(help="Added to the gate. By default 1 from scratch, else 0.")] = None,
    groups: Annotated[int | None, Option(help="Micro: the number of groups. By default 2.")] = None,
    reduction: Annotated[float | None, Option(help="Micro: input width over hidden width. By default 2.")] = None,
    from_scratch: o.FromScratch = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Show what would change, and write nothing.")] = False,
    data: o.MaybeData = None,
    teacher: o.Teacher = None,
    runtime: o.Runtimes = None,
    precision: o.Precisions = None,
    out: o.Out = None,
    *,
    network: ModelOptions,
    training: TrainingOptions,
    timing: TimingOptions,
    json: o.Json = False,
) -> None:
    """Make a model cheaper, and show it before and after.

    With --data, it also refits, trains and scores; --epochs 0 leaves out the training.
    """
    if (method is None) == (plan is None):
        raise UserError("Pass either --method, such as ghost-pe, or --plan.")
    if data is None and (idle := o.given(**asdict(training) | {"seed": None}, teacher=teacher)):
        raise UserError(f"--{min(idle).replace('_', '-')} is for training, which needs --data. Pass that too.")

    from compress.card import card_of
    from compress.files import validate
    from compress.methods import plan as plans
    from compress.store import versioned
    from compress.store.folder import save
    from compress.training import cluster
    from compress.workflows.network import prepare_to_train
    from compress.workflows.single import before_and_after, teach
    from compress.workflows.spec import Variant, folder_name
    from compress.workflows.variants import build, follow, stage_options

    settings = o.given(layers=layers, macs=macs, from_scratch=from_scratch, cheap_kernel=cheap_kernel)
    settings |= o.given(gate_offset=gate_offset, groups=groups, reduction=reduction)
    if plan and settings:
        raise UserError(f"A plan says what to do with each layer. Drop --{min(settings).replace('_', '-')}.")
    variant = None if plan else validate(Variant, settings | {"method": method}, "The swap")
    bench = timing.bench(runtime, precision, data, seconds=SECONDS)
    corpus = o.open_corpus(data)
    before = network.open(model, corpus, training.seed)
    if corpus:
        prepare_to_train(before, corpus, training.seed or 0)
    skipped: dict[str, str] = {}
    change: partial[nn.Module]
    if variant:
        if corpus and card_of(before).trained == "none":  # there is nothing to inherit
            variant = variant.model_copy(update={"from_scratch": True})
        name, change, options = variant.title, partial(build, variant, skipped=skipped), stage_options(variant)
    else:
        steps = versioned.read(plan or Path(), plans.KIND, plans.Plan)
        name, change, options = "plan", partial(follow, steps), steps.model_dump()
    if dry_run:
        _preview(before, change(before), skipped, json)
        return
    default = folder_name(f"{card_of(before).title}+{name}")
    after: Any
    if corpus and training.epochs != 0:
        training_config = training.training_config(teacher=teacher, trust_code=network.trust_code)
        with training.joined():
            out = cluster.on_first(partial(o.own_path, out, default))
            after = teach(before, partial(change, corpus=corpus), corpus, training_config, out, options)
    else:
        out = o.free_path(out, default)
        save(after := change(before, corpus=corpus), out)
    result = before_and_after(before, after, name, bench, corpus, out)
    remark = [f"{len(skipped)} of the chosen units were skipped: --dry-run says why."] * bool(skipped)
    if not corpus and card_of(after).trained == "none":
        remark.append("The weights are random. For a model to use, start from trained weights or pass --data.")
    emit_change(json, result, {"out": out, "skipped": skipped}, [*remark, f"Saved to {out}"])
