"""A search on a data set, from a model to the folder that holds the answer."""

import hashlib
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torch import nn

from compress import machine, runtimes
from compress.card import card_of, preprocess_of
from compress.errors import UserError
from compress.files import staged
from compress.graph.copying import copy_model
from compress.measure.corpus import Corpus
from compress.measure.entries import describe
from compress.measure.latency import TimingConfig, result_of, time_models
from compress.report.analysis import NATIVE, Analysis
from compress.store import results
from compress.store.folder import fingerprint
from compress.store.results import BASELINE, ORIGINAL, Result
from compress.training import cluster
from compress.training.process import tune_for_training
from compress.workflows.code import code_fingerprint
from compress.workflows.network import prepare_to_train
from compress.workflows.search.found import Found, found_by
from compress.workflows.search.goal import Goal
from compress.workflows.search.journal import Journal
from compress.workflows.search.meter import Meter
from compress.workflows.search.search import Search, check_reach
from compress.workflows.search.subject import CorpusSubject
from compress.workflows.search.verdict import CHOSEN, Verdict, verdict_on
from compress.workflows.single import TrainingConfig, train_model


@dataclass(frozen=True)
class Answer:
    out: Path
    found: Found
    result: Result
    verdict: Verdict


def _key(original: nn.Module, corpus: Corpus, config: TrainingConfig, runtime: str, threads: int) -> str:
    """Of all that a journal depends on. Kernels, blocks and the refit have a say, and so this package's source."""
    source = hashlib.sha256(b"".join(file.read_bytes() for file in sorted(Path(__file__).parents[2].rglob("*.py"))))
    model = fingerprint(original), code_fingerprint(original), preprocess_of(original), card_of(original).class_names
    facts = model, corpus.fingerprint, config, runtime, threads, machine.describe(), source.hexdigest()
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _measured(original: nn.Module, found: Found, bench: TimingConfig, corpus: Corpus) -> Result:
    """The one look at the test split. The original is timed on the other runtimes too, for the overall gain."""
    peers = (runtime for runtime in runtimes.default_peers() if runtime != NATIVE)
    models, everywhere = {BASELINE: original, CHOSEN: found.model}, (found.runtime, *peers)
    wanted = {(name, found.runtime, found.precision) for name in models}
    wanted |= {(BASELINE, runtime, "fp32") for runtime in everywhere}
    bench = bench.model_copy(update={"runtimes": everywhere, "precisions": (found.precision,)})
    schedule = f"{CHOSEN} trained to epoch {found.epochs}, and the baseline no further" if found.epochs else ""
    entries, protocol = describe(models, corpus, schedule)
    return result_of(entries, time_models(models, bench, corpus, only=wanted), bench, protocol)


def search_on_data(
    original: nn.Module,
    corpus: Corpus,
    goal: Goal,
    config: TrainingConfig,
    bench: TimingConfig,
    claim: Callable[[], Path],
    precision: str | None = None,
    device: str = "auto",
) -> Answer:
    """On the first of `bench`'s runtimes. `claim` gives the folder to write, beside which unfinished work is kept."""
    original.eval()
    prepare_to_train(original, corpus, config.seed)
    if goal.max_loss is not None and card_of(original).trained != "all":
        raise UserError(
            f"{card_of(original).title} is not trained on {corpus.dataset.name}, so it has no accuracy to keep. "
            "Run `compress train` first, and search from the folder that it writes."
        )
    if corpus.imitates(original) and not config.distil:
        raise UserError(f"{corpus.dataset.name} has no labels that this model can learn from. Drop --no-distil.")
    runtime = bench.runtimes[0]
    tune_for_training()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, cluster.joined(device):
        out = cluster.on_first(claim)
        work = out.resolve().with_name(f"{out.resolve().name}.search")
        subject = CorpusSubject(original, corpus, config)
        meter = Meter(subject, runtime, bench.threads, Path(scratch))
        if goal.max_loss is None:
            cluster.on_first(partial(check_reach, goal, meter, precision or "fp32"))
        else:
            cluster.on_first(partial(subject.check_val, goal.max_loss))
        if card_of(original).trained != "all":
            original = train_model(original, copy_model, corpus, config, out.with_name(f"{out.name}.{ORIGINAL}")).model
            subject = CorpusSubject(original, corpus, config)
            meter = Meter(subject, runtime, bench.threads, Path(scratch))
        exact_epochs = "epochs" in config.changes
        if goal.max_loss is not None and not exact_epochs:
            subject.epochs = subject.recipe.epochs * subject.task.search_length
        key = cluster.on_first(partial(_key, original, corpus, config, runtime, bench.threads))
        search = Search(subject, goal, meter, Journal(work / key, original), precision, exact_epochs)
        chosen = search.run()
    found = found_by(search, chosen)
    result = _measured(original, found, bench, corpus)
    analysis = Analysis(result)
    with staged(out) as folder:
        found.write(folder, analysis)
        results.write(folder / results.FILE, result)
    shutil.rmtree(work)
    return Answer(out, found, result, verdict_on(goal, analysis, found.runtime, found.precision))
