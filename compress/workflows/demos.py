"""The studies that need no download, by their data. Each is sized to finish in minutes on two cores."""

from pathlib import Path
from typing import Any

from torch import nn

from compress import runtimes
from compress.card import card_of
from compress.console import say
from compress.files import check_free, claimed, unused
from compress.measure.latency import TimingConfig
from compress.report.analysis import Analysis
from compress.store import results
from compress.store.folder import fingerprint, load
from compress.workflows.search.goal import Goal
from compress.workflows.search.on_data import search_on_data
from compress.workflows.search.verdict import CHOSEN, Verdict, verdict_on
from compress.workflows.single import TrainingConfig
from compress.workflows.spec import Study

DEFAULT = "shapes"
SEARCH, GOAL, SEARCH_EPOCHS = "search", Goal(max_loss=2), 8  # its folder, inside the run's
DEMOS: dict[str, dict[str, Any]] = {
    "shapes": {
        "model": "mobilenet-v1",
        "form": "imagenet",
        "width": 0.5,
        "methods": ["ghost-pe", "prune"],
        "original_epochs": 8,
        "epochs": 2,
        "training": {"batch_size": 32, "learning_rate": 0.01, "tuning_rate": 0.1, "features_rate": 1, "zoom": (1, 1)},
        "seconds": 4,
    },
    "digits": {
        "model": "mobilenet-v1",
        "width": 0.5,
        "epochs": 12,
        "training": {"learning_rate": 0.01, "tuning_rate": 0.3, "features_rate": 1, "zoom": (1, 1)},
        "seconds": 8,
    },
    "synthetic": {
        "model": "tcpd-compressed",
        "methods": ["ghost-pe", "l1"],
        "original_epochs": 12,
        "epochs": 3,
        "seconds": 8,
    },
}


def _still_holds(earlier: results.Result, baseline: nn.Module, bench: TimingConfig) -> bool:
    """Whether that search started from this very model, and was timed in this way on this machine."""
    timed = {(timing.runtime, timing.threads) for timing in earlier.timings if timing.model == CHOSEN}
    return (
        earlier.models[0].fingerprint == fingerprint(baseline)
        and timed == {(bench.runtimes[0], bench.threads)}
        and earlier.machine == bench.here()
    )


def closing_search(study: Study, folder: Path, device: str) -> Verdict:
    """From the baseline of the finished run in `folder`. One that is there already, and still holds, is only read."""
    out, runtime = folder / SEARCH, study.runtimes[0] if study.runtimes else runtimes.default_runtime()
    bench = TimingConfig(runtimes=(runtime,), threads=study.threads, seconds=study.seconds, label=study.label)
    with claimed(folder), claimed(out):
        baseline = load(folder / results.BASELINE)
        if (out / results.FILE).exists():
            if _still_holds(earlier := results.read(out), baseline, bench):
                precision = card_of(load(out)).precision
                assert precision
                return verdict_on(GOAL, Analysis(earlier), runtime, precision)
            out.rename(kept := unused(folder / f"earlier-{SEARCH}"))
            say(f"The earlier search is kept as {kept}.")
        check_free(out)
        say(f"Searching for the fastest model within {GOAL.max_loss:g} points of the baseline")
        assert study.data
        changes = study.training | {"epochs": SEARCH_EPOCHS}
        config = TrainingConfig(recipe=study.recipe, changes=changes, seed=study.seed, distil=study.distil)
        corpus = study.corpus(study.data)
        return search_on_data(baseline, corpus, GOAL, config, bench, lambda: out, device=device).verdict
