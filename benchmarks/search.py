"""The search against each single method and stock Torch-Pruning, at equal native speed-ups and equal fine-tuning.

It needs `pip install torch-pruning`, and a trained classifier's folder. Run again, it continues.
"""

import copy
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch_pruning
from torch import Tensor, nn

import compress
from benchmarks import common
from compress.card import example_for, update_card
from compress.measure.corpus import Corpus
from compress.measure.entries import entry_for, protocol_for, run_for
from compress.measure.latency import Bench, result_of, time_models
from compress.measure.statistics import speedup
from compress.methods import edits, plan
from compress.report import document, tables
from compress.report.analysis import Analysis
from compress.report.table import Cell, Table, number, points, ratio
from compress.store import results, versioned
from compress.training.process import tune_for_training
from compress.workflows.search.search import Goal, Search
from compress.workflows.single import TrainingConfig, teach
from compress.workflows.spec import Variant, folder_name
from compress.workflows.variants import build, follow

NATIVE = Bench(runtimes=("native",), seconds=4)


def kept_inputs(old: Tensor, new: Tensor) -> list[int]:
    """Found by their weights. Distillation needs them, to give this peer the same help as the others."""
    old, first = (
        old.reshape(*old.shape[:2], -1)[..., 0],
        new.reshape(*new.shape[:2], -1)[new.flatten(1).abs().sum(1).argmax(), :, 0],
    )
    return (first[:, None] == old[torch.isin(old, first).sum(dim=1).argmax()]).int().argmax(dim=1).tolist()


def stock_pruning(share: float, model: nn.Module) -> nn.Module:
    """As its README does it: L1 importance over every layer but the classifier, with widths rounded to 8."""
    pruned, example = copy.deepcopy(model), example_for(model)
    options = {"pruning_ratio": 1 - share**0.5, "ignored_layers": [pruned.get_classifier()], "round_to": 8}
    pruner = torch_pruning.pruner.BasePruner(
        pruned, example, torch_pruning.importance.GroupMagnitudeImportance(p=1), **options
    )
    pruner.step()
    twin, before = copy.deepcopy(model), dict(model.named_modules())
    for name, layer in pruned.named_modules():  # the same widths as recorded edits, so that the folder can be loaded
        if (
            isinstance(layer, nn.Conv2d | nn.Linear | nn.BatchNorm2d)
            and layer.weight.shape != before[name].weight.shape
        ):
            inputs = (
                kept_inputs(before[name].weight, layer.weight)
                if getattr(layer, "groups", 1) == 1 < layer.weight.ndim
                else None
            )
            edits.apply(
                twin,
                edits.Select(layer=name, inputs=inputs or range(len(layer.weight)), outputs=range(len(layer.weight))),
            )
    twin.load_state_dict(pruned.state_dict())
    update_card(twin, methods=("torch-pruning",))
    return twin


def gain_of(model: nn.Module, changed: nn.Module) -> float:
    old, new = time_models({"old": model, "new": changed}, NATIVE, brief=True)
    return speedup(old.samples_ms, new.samples_ms).value


def share_for(goal: float, model: nn.Module, change: Callable[[float, nn.Module], nn.Module]) -> float:
    """The largest share of the MACs, in steps of 4%, that is measured to reach the goal."""
    share = min(1.0, 1.04 / goal)
    while (gain := gain_of(model, change(share, model))) < goal:
        share *= min(0.96, gain / goal)
    return round(share, 3)


def l1(share: float, model: nn.Module, corpus: Corpus | None = None) -> nn.Module:
    return build(Variant(method="l1", macs=share), model, corpus)


def main() -> None:
    parser = common.parser(__doc__, "search")
    parser.add_argument("model")
    parser.add_argument("--data", required=True)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--work", type=Path, default=Path("runs/search-benchmark"), help="where the models go")
    arguments = parser.parse_args()
    tune_for_training()
    model, corpus, work = compress.load(arguments.model), Corpus(arguments.data), arguments.work
    changes, notes = {"baseline": (copy.deepcopy, {})}, []
    for goal in (1.5, 2.0):
        if not (path := work / f"{goal}.json").exists():
            start = time.perf_counter()
            versioned.write(path, plan.KIND, Search(model, corpus, Goal(speedup=goal), NATIVE).choose(model)[0])
            notes.append(f"The search for {goal}× took {time.perf_counter() - start:.0f} s.")
        steps = versioned.read(path, plan.KIND, plan.Plan)
        changes[f"search {goal}×"] = partial(follow, steps, corpus=corpus), steps.model_dump()
        for name, change, fitted in (
            ("l1", l1, partial(l1, corpus=corpus)),
            ("Torch-Pruning", stock_pruning, stock_pruning),
        ):
            if not (path := work / f"{name}-{goal}.txt").exists():
                path.write_text(str(share_for(goal, model, change)))
            changes[f"{name} {goal}×"] = partial(fitted, share := float(path.read_text())), {"share": share}
    blocks = {
        name: gain_of(model, build(Variant(method=name, layers="all"), model))
        for name in ("ghost", "ghost-pe", "micro")
    }
    notes.append(
        f"On every unit, blocks alone reach {', '.join(f'{gain:.2f}× ({name})' for name, gain in blocks.items())}."
    )

    training_config = TrainingConfig(changes={"epochs": arguments.epochs, "batch_size": 32})
    trained = {
        name: teach(model, change, corpus, training_config, work / folder_name(name), options)
        for name, (change, options) in changes.items()
    }
    entries = [
        entry_for(name, each.model, runs=[run_for(each.model, corpus, start=each.training.start)])
        for name, each in trained.items()
    ]
    bench = NATIVE.model_copy(update={"seconds": 30})
    timings = time_models({name: each.model for name, each in trained.items()}, bench, brief=True)
    protocol = protocol_for(model, corpus, f"{arguments.epochs} epochs of fine-tuning each")
    analysis = Analysis(result_of(entries, timings, bench, protocol))
    results.write(arguments.out / results.FILE, analysis.result)
    document.write(document.compose([arguments.out]), arguments.out)
    records: list[dict[str, Cell | str]] = [
        {
            "model": entry.name,
            "speed-up": ratio(analysis.gains(entry, "fp32")["method"]),
            "top-1": number(analysis.score(entry, None), 1),
        }
        | {"against the baseline": points(analysis.difference(analysis.baseline, entry))}
        | {
            "against the search": points(
                analysis.difference(entries[1 + (place - 1) // 3 * 3], entry) if place else None
            )
        }
        for place, entry in enumerate(entries)
    ]
    common.publish(
        arguments.out, "Search", tables.conditions(analysis), Table.of("search", "Measured afresh", records, notes)
    )


if __name__ == "__main__":
    main()
