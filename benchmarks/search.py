"""The search against the best that a user can assemble without it.

That is stock Torch-Pruning at several ratios, times several input sizes. Each of those models is distilled from the
original's logits for as long as the longest-trained of the search's models, at the better rate for its ratio, and timed
on every other runtime in fp32 and int8. It needs `pip install torch-pruning`, a trained classifier's folder, and the
folders that `search --max-loss` made of it. Run again, it continues.
"""

import copy
import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, count, product
from pathlib import Path
from statistics import fmean, geometric_mean, median

import torch_pruning
from torch import nn

import compress
from benchmarks import common
from compress import runtimes
from compress.card import card_of, example_for, update_card
from compress.files import write_text
from compress.measure.corpus import Corpus
from compress.measure.entries import describe
from compress.measure.latency import TimingConfig, result_of, time_models
from compress.report import tables
from compress.report.analysis import NATIVE, Analysis, Timed, fastest, gain
from compress.report.table import Cell, Table, number, ratio
from compress.store import results
from compress.store.results import BASELINE
from compress.tasks import recipe_for
from compress.tasks.recipes import Recipe
from compress.training.checkpoint import Checkpoint
from compress.training.loop import Trainer
from compress.training.process import tune_for_training
from compress.workflows.search.teaching import WORTH_QUANTISING, accelerator

TIMED_STEPS = 9


def assembled(original: nn.Module, pruning_ratio: float, scale: float) -> nn.Module:
    """As Torch-Pruning's README does it: L1 importance in every layer but the classifier, and widths rounded to 8."""
    model, example = copy.deepcopy(original), example_for(original)
    if pruning_ratio:
        classifier = [layer for layer in model.modules() if isinstance(layer, nn.Linear)][-1:]
        importance = torch_pruning.importance.GroupMagnitudeImportance(p=1)
        options = {"pruning_ratio": pruning_ratio, "ignored_layers": classifier, "round_to": 8}
        torch_pruning.pruner.BasePruner(model, example, importance, **options).step()
    model = compress.swap(model, "resize", example, scale=scale) if scale < 1 else model
    update_card(model, methods=("torch-pruning",))
    return model


def trainer(model: nn.Module, original: nn.Module, corpus: Corpus, recipe: Recipe, features: bool = False) -> Trainer:
    task = corpus.task(original, "train")
    accelerate = accelerator(WORTH_QUANTISING, corpus.quantisation_images(original), task.damage)
    return Trainer(model, task, recipe, teacher=original, inherited=features, accelerate=accelerate)


def step_seconds(model: nn.Module, original: nn.Module, corpus: Corpus, features: bool = False) -> Iterator[float]:
    pilot = trainer(copy.deepcopy(model), original, corpus, recipe_for("classify"), features)
    steps = chain.from_iterable(map(pilot.steps, count()))
    while True:
        start = time.process_time()
        next(steps)
        yield time.process_time() - start


def better_rate(model: nn.Module, original: nn.Module, corpus: Corpus) -> float:
    """The recipe's rate for tuning, or the higher one that the search trains at, by one epoch and on val."""
    recipe, scores = recipe_for("classify", epochs=1), {}
    for rate in (recipe.tuning_rate, recipe.tuning_rate * recipe.features_rate):
        pilot = trainer(copy.deepcopy(model), original, corpus, recipe.model_copy(update={"tuning_rate": rate}))
        scores[rate] = pilot.fit(corpus.validation(model), title="Choosing the rate")[-1]["val"]
    return max(scores, key=scores.__getitem__)


def equal_epochs(epochs: int, ours: nn.Module, rival: nn.Module, original: nn.Module, corpus: Corpus) -> float:
    """The rival's that take as long as so many of ours. Their steps are timed in turn."""
    own, other = step_seconds(ours, original, corpus, features=True), step_seconds(rival, original, corpus)
    return epochs * median(next(own) / next(other) for _ in range(TIMED_STEPS))


def kept(path: Path, measure: Callable[[], float]) -> float:
    """So that a run that continues has the settings that it began with."""
    if not path.exists():
        write_text(path, str(measure()))
    return float(path.read_text())


def comparison(analysis: Analysis, precisions: dict[str, str]) -> tuple[str, Table, Table]:
    """`precisions` are those of the search's models."""
    score = partial(common.score_of, analysis)
    theirs = [entry for entry in analysis.models if entry.name not in precisions]
    sound = [timed for entry in theirs for timed in analysis.peers(entry, "int8")]

    def rival_at(least: float) -> Timed:
        return fastest(timed for timed in sound if score(timed) >= least) or max(sound, key=score)

    matches: list[dict[str, Cell | str]] = []
    for name, precision in precisions.items():
        own = {timed.timing.runtime: timed for timed in analysis.timed.values() if timed.timing.model == name}
        ours = analysis.timed[name, NATIVE, precision]
        rival = rival_at(score(ours))
        scores = {"top-1": number(score(ours), 1), "rival": rival.title, "its top-1": number(score(rival), 1)}
        matches.append({"model": name} | scores | {f"on {each}": ratio(gain(rival, own[each])) for each in own})

    def record(timed: Timed) -> dict[str, Cell | str]:
        names: dict[str, Cell | str] = timed.timing.model_dump(include={"model", "runtime", "precision"})
        return names | {"ms": number(timed.ms), "top-1": number(score(timed), 1)}

    found = [analysis.timed[name, NATIVE, precision] for name, precision in precisions.items()]
    best = filter(None, (analysis.best_other(entry, "int8") for entry in theirs))
    mean_score, mean_ms = fmean(map(score, found)), geometric_mean(timed.ms for timed in found)
    rival = rival_at(mean_score)
    answer = (
        f"On average, the search's models score {mean_score:.1f}, and on native are {rival.ms / mean_ms:.2f}× as fast "
        f"as their rival: {rival.title}, which scores {score(rival):.1f}."
    )
    rule = "A model's rival is the fastest of the others to score as well, or else their best."
    notes = [tables.conditions(analysis), "Each other model is on its fastest runtime that keeps its score."]
    return (
        answer,
        Table.of("gains", "Each model's gain over its rival", matches, [rule]),
        Table.of("search", "Measured side by side", list(map(record, (*found, *best))), notes),
    )


def main() -> None:
    parser = common.parser(__doc__, "search")
    parser.add_argument("original", help="a trained classifier's folder")
    parser.add_argument("found", nargs="+", type=Path, help="the folders that searches made of it")
    parser.add_argument("--data", required=True)
    parser.add_argument("--epochs", type=int, required=True, help="the most that one of those was trained for")
    parser.add_argument("--ratios", type=float, nargs="+", default=[0, 0.15, 0.3, 0.45])
    parser.add_argument("--scales", type=float, nargs="+", default=[1, 0.875, 0.75, 0.625])
    parser.add_argument("--runtimes", nargs="+", default=[n for n in runtimes.default_peers() if n != "native"])
    parser.add_argument("--seconds", type=float, default=60)
    arguments = parser.parse_args()
    tune_for_training()
    original, corpus = compress.load(arguments.original), Corpus(arguments.data)
    ours = {folder.name: compress.load(folder) for folder in arguments.found}
    largest = max(ours.values(), key=lambda model: compress.count(model, example_for(model)).macs)
    settings = [pair for pair in product(arguments.ratios, arguments.scales) if pair != (0, 1)]
    rivals = {f"ratio {share:g}, scale {scale:g}": assembled(original, share, scale) for share, scale in settings}
    for (share, scale), model in zip(settings, rivals.values(), strict=True):
        rate = kept(arguments.out / f"rate-{share:g}.txt", partial(better_rate, model, original, corpus))
        in_equal_time = partial(equal_epochs, arguments.epochs, largest, model, original, corpus)
        epochs = kept(arguments.out / f"epochs-{share:g}-{scale:g}.txt", in_equal_time)
        recipe = recipe_for("classify", epochs=math.ceil(epochs), tuning_rate=rate)
        checkpoint = Checkpoint(arguments.out / f"{share:g}-{scale:g}.checkpoint", recipe.model_dump())
        trainer(model, original, corpus, recipe).fit(resume=checkpoint, title=f"ratio {share:g}, scale {scale:g}")

    models = {BASELINE: original, **ours, **rivals}
    precisions = {name: card_of(model).precision for name, model in ours.items()}
    bench = TimingConfig(
        runtimes=("native", *arguments.runtimes), precisions=common.PRECISIONS, seconds=arguments.seconds
    )
    wanted = {*product((BASELINE, *rivals), arguments.runtimes, common.PRECISIONS)}
    wanted |= {(name, runtime, precisions[name]) for name, runtime in product(ours, bench.runtimes)}
    entries, protocol = describe(models, corpus, "equal training time for each changed model")
    result = result_of(entries, time_models(models, bench, corpus, only=wanted), bench, protocol)
    results.write(arguments.out / results.FILE, result)
    common.publish(arguments.out, "Search", *comparison(Analysis(result), precisions))


if __name__ == "__main__":
    main()
