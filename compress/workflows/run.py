"""The main job: train a study's variants, measure them, and write the result beside them."""

import contextlib
from pathlib import Path

from compress.console import say
from compress.errors import UserError
from compress.files import check_free, claimed, unused
from compress.measure.entries import entry_for, protocol_for, run_for
from compress.measure.latency import result_of, time_models
from compress.methods import METHODS
from compress.report import document
from compress.report.table import counted
from compress.store import results, versioned
from compress.store.folder import fingerprint
from compress.store.results import BASELINE, ORIGINAL, Entry, Result
from compress.training import cluster
from compress.training.settings import is_version_1
from compress.workflows.samples import sample_detections
from compress.workflows.spec import Study, Variant
from compress.workflows.training_run import FILE as TRAINING_FILE
from compress.workflows.training_run import Trained
from compress.workflows.variants import Runner

KIND, FILE = "compress-study", "study.json"
REPORT = "report"


def _schedule(runner: Runner) -> str:
    """For a caption. The recipe's settings are in the study's file."""
    study, task = runner.study, runner.corpus.task_name
    epochs = {variant.title: study.recipe_for(variant, task).epochs for variant in study.entrants()}
    common = epochs[BASELINE]
    parts = [f"{counted(common, 'epoch')} each"]
    if study.training.keys() - {"epochs"}:
        parts[0] += " of the study's own recipe"
    elif study.recipe != "default":
        parts[0] += f" of the {study.recipe} recipe"
    parts += [f"but {count} for {name}" for name, count in epochs.items() if count != common]
    if original := runner.finished.get(ORIGINAL):
        start = "pretrained weights" if study.pretrained else "the given weights" if study.weights else "scratch"
        parts.append(f"after {len(original.training.history)} from {start} for the original")
    schedule = ", ".join(parts)
    if winner := runner.runs[BASELINE][0].training.copy_of:
        schedule += f"; the baseline is {winner}" + ", chosen on val" * (len(runner.candidates) > 1)
    if earlier := [name for name, done in runner.finished.items() if is_version_1(done.training.settings)]:
        schedule += f"; made by an earlier release, with its methods: {', '.join(earlier)}"
    return schedule


def _passed_over(runner: Runner) -> dict[str, Trained]:
    """The baseline's other candidates."""
    winner = runner.runs[BASELINE][0].training.copy_of
    return {name: candidate for name, candidate in runner.candidates.items() if name != winner}


def _entry(runner: Runner, variant: Variant) -> Entry:
    trained = runner.runs[variant.title]
    runs = [
        run_for(each.model, runner.corpus, seed, **each.training.facts())
        for seed, each in enumerate(trained, start=runner.study.seed)
    ]
    fresh = variant.from_scratch or not all(METHODS[method].inherits for method in variant.methods)
    weights = "from scratch" if fresh else "inherited" if runs[0].start is not None else None
    if trained[0].training.copy_of == ORIGINAL:
        weights = ORIGINAL
    published = runner.study.published.get(variant.title)
    return entry_for(variant.title, trained[0].model, runs=runs, weights=weights, published=published)


def _still_holds(earlier: Result, runner: Runner) -> bool:
    """Whether it measured these very models, in this way, on this machine."""
    study = runner.study
    models = [
        (name, fingerprint(runs[0].model), len(runs), study.published.get(name)) for name, runs in runner.runs.items()
    ]
    slots = [study.slot(name, *pair) for name in runner.runs for pair in study.pairs_and_references()]
    return (
        models == [(entry.name, entry.fingerprint, len(entry.runs), entry.published) for entry in earlier.models]
        and slots == [timing.model_dump(include=set(slots[0])) for timing in earlier.timings]
        and list(_passed_over(runner)) == [entry.name for entry in earlier.uncompressed]
        and (earlier.protocol and earlier.protocol.fingerprint) == runner.corpus.fingerprint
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
    uncompressed = [
        entry_for(name, each.model, runs=[run_for(each.model, runner.corpus, study.seed, **each.training.facts())])
        for name, each in _passed_over(runner).items()
    ]
    protocol = protocol_for(models[BASELINE], runner.corpus, _schedule(runner))
    result = result_of(entries, time_models(models, study, runner.corpus), study, protocol, uncompressed)
    if picture := sample_detections(models[BASELINE], runner.corpus):
        document.save_picture(picture, runner.folder)
    if path.exists():
        path.rename(kept := unused(path.with_stem("earlier-result")))
        say(f"The earlier result is kept as {kept}.")
    results.write(path, result)


def _check_folder(folder: Path) -> None:
    """It may be a stranger's, whose links would have this run write anywhere. A finished model is only read."""
    if not (folder / FILE).exists():
        check_free(folder)
    for path in (*folder.glob("*"), *(folder / REPORT).glob("*")):
        if path.is_symlink() and (path.name == REPORT or not (path / TRAINING_FILE).exists()):
            raise UserError(f"{path} is a link, which the run would write through. Remove it.")
    if (folder / results.FILE).exists():
        results.read(folder)


def run_study(study: Study, folder: Path, *, trust_code: bool = False, device: str = "auto") -> list[document.Section]:
    """Run again, it does only what is left. If it is refused, the folder stays as it was."""
    if study.data is None:
        raise UserError("The study names no data. Pass --data, or set `data` in the file.")
    study.check(calibrated=True)
    with contextlib.ExitStack() as claim:
        with cluster.joined(device):
            cluster.on_first(lambda: claim.enter_context(claimed(folder)))
            with cluster.agreed():
                _check_folder(folder)
                runner = Runner(study, study.corpus(study.data, trust_code=trust_code), folder, trust_code)
                runner.rehearse()
            runner.check()
            if not cluster.on_first((folder / FILE).exists):
                cluster.on_first(lambda: versioned.write(folder / FILE, KIND, study))
            runner.train()
        versioned.write(folder / FILE, KIND, study)
        _measure(runner)
        sections = document.compose([folder])
        document.write(sections, folder / REPORT)
    return sections
