"""The main job: train a study's variants, measure them, and write the result beside them."""

import contextlib
from pathlib import Path

from compress.console import say
from compress.errors import UserError
from compress.files import check_free, claimed, unused
from compress.measure.corpus import Corpus
from compress.measure.entries import entry_for, protocol_for, run_for
from compress.measure.latency import result_of, time_models
from compress.methods import METHODS
from compress.report import document
from compress.store import results, versioned
from compress.store.folder import fingerprint
from compress.store.results import BASELINE, Entry, Result
from compress.study.samples import sample_detections
from compress.study.spec import ORIGINAL, Study, Variant
from compress.study.variants import Runner
from compress.training import cluster

KIND, FILE = "compress-study", "study.json"
REPORT = "report"


def _schedule(runner: Runner) -> str:
    study, settings = runner.study, runner.runs[BASELINE][0].training.settings
    parts = [f"{settings['epochs']} epoch{'s' * (settings['epochs'] > 1)} each of the {study.recipe} recipe"]
    if study.training:
        parts[0] += f" ({', '.join(f'{key} {value}' for key, value in study.training.items())})"
    if original := runner.originals.get(ORIGINAL):
        start = "pretrained weights" if study.pretrained else "the given weights" if study.weights else "scratch"
        parts.append(f"after {len(original.training.history)} from {start} for the original")
    if any(runs[0].training.settings["teacher"] for runs in runner.runs.values()):
        parts.append("with distillation where weights are swapped")
    epochs = {name: runs[0].training.settings["epochs"] for name, runs in runner.runs.items()}
    parts += [f"but {count} for {name}" for name, count in epochs.items() if count != settings["epochs"]]
    return ", ".join(parts)


def _entry(runner: Runner, variant: Variant) -> Entry:
    trained = runner.runs[variant.title]
    runs = [
        run_for(each.model, runner.corpus, seed, start=each.training.start, history=each.training.history)
        for seed, each in enumerate(trained, start=runner.study.seed)
    ]
    fresh = variant.from_scratch or not all(METHODS[method].inherits for method in variant.methods)
    weights = "from scratch" if fresh else "inherited" if runs[0].start is not None else None
    published = runner.study.published.get(variant.title)
    return entry_for(variant.title, trained[0].model, runs=runs, weights=weights, published=published)


def _still_holds(earlier: Result, runner: Runner) -> bool:
    """Whether it measured these very models, in this way, on this machine."""
    study = runner.study
    models = [
        (name, fingerprint(runs[0].model), len(runs), study.published.get(name)) for name, runs in runner.runs.items()
    ]
    slots = [study.slot(name, *pair) for name in runner.runs for pair in study.pairs()]
    return (
        models == [(entry.name, entry.fingerprint, len(entry.runs), entry.published) for entry in earlier.models]
        and slots == [timing.model_dump(include=set(slots[0])) for timing in earlier.timings]
        and earlier.machine == study.here()
    )


def _measure(runner: Runner) -> None:
    path = runner.folder / results.FILE
    if path.exists() and _still_holds(results.read(path), runner):
        say(f"Everything is measured already. To time it again, remove {path}.")
        return
    say("Scoring")
    study, models = runner.study, {name: runs[0].model for name, runs in runner.runs.items()}
    entries = [_entry(runner, variant) for variant in study.entrants()]
    protocol = protocol_for(models[BASELINE], runner.corpus, _schedule(runner))
    result = result_of(entries, time_models(models, study, runner.corpus), study, protocol)
    if runner.corpus.dataset.task == "detect":
        document.save_picture(sample_detections(models[BASELINE], runner.corpus), runner.folder)
    if path.exists():
        path.rename(kept := unused(path.with_stem("earlier-result")))
        say(f"The earlier result is kept as {kept}.")
    results.write(path, result)


def run_study(study: Study, folder: Path, *, trust_code: bool = False) -> list[document.Section]:
    """Run again, it does only what is left."""
    if study.data is None:
        raise UserError("The study names no data. Pass --data, or set `data` in the file.")
    study.check(calibrated=True)
    if not (folder / FILE).exists():
        check_free(folder)
    runner = Runner(study, Corpus(study.data), folder, trust_code)
    runner.rehearse()
    with contextlib.ExitStack() as lock:
        with cluster.joined():
            cluster.gather(None)  # every process has checked the folder before the first one writes to it
            if cluster.rank() == 0:
                lock.enter_context(claimed(folder))
                versioned.write(folder / FILE, KIND, study)
            runner.train()
        _measure(runner)
        sections = document.compose([folder])
        document.write(sections, folder / REPORT)
    return sections
