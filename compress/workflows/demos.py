"""The studies that need no download, by their data. Each is sized to finish in minutes on two cores."""

from pathlib import Path
from typing import Any

from compress import runtimes
from compress.card import card_of
from compress.console import say
from compress.files import claimed
from compress.measure.latency import TimingConfig
from compress.report.analysis import Analysis
from compress.store import results
from compress.store.folder import load
from compress.workflows.search.goal import Goal
from compress.workflows.search.on_data import search_on_data
from compress.workflows.search.verdict import Verdict, verdict_on
from compress.workflows.single import TrainingConfig
from compress.workflows.spec import Study

DEFAULT = "shapes"
SEARCH, GOAL, SEARCH_EPOCHS = "search", Goal(max_loss=1), 1  # its folder, inside the run's
DEMOS: dict[str, dict[str, Any]] = {
    "shapes": {
        "model": "mobilenet-v1",
        "form": "imagenet",
        "width": 0.5,
        "methods": ["ghost", "ghost-pe", "micro", "l1"],
        "original_epochs": 8,
        "epochs": 1,
        "training": {"batch_size": 32, "learning_rate": 0.01, "tuning_rate": 0.1, "features_rate": 1, "zoom": (1, 1)},
        "seconds": 6,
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


def closing_search(study: Study, folder: Path, device: str) -> Verdict:
    """From the baseline of the finished run in `folder`. One that is there already is only read."""
    out = folder / SEARCH
    with claimed(out):
        if (out / results.FILE).exists():
            card = card_of(load(out))
            assert card.runtime and card.precision
            return verdict_on(GOAL, Analysis(results.read(out)), card.runtime, card.precision)
        say(f"Searching for the fastest model within {GOAL.max_loss:g} point of the baseline")
        assert study.data
        config = TrainingConfig(changes=study.training | {"epochs": SEARCH_EPOCHS}, seed=study.seed)
        runtime = study.runtimes[0] if study.runtimes else runtimes.default_runtime()
        bench = TimingConfig(runtimes=(runtime,), threads=study.threads, seconds=study.seconds, label=study.label)
        baseline, corpus = load(folder / results.BASELINE), study.corpus(study.data)
        return search_on_data(baseline, corpus, GOAL, config, bench, lambda: out, device=device).verdict
