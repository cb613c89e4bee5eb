"""What int8 costs each runtime in accuracy, and what leaving layers in float to keep it costs in time."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from torch import nn

import compress
from benchmarks import common
from compress import runtimes
from compress.card import card_of, example_for
from compress.measure.corpus import Corpus
from compress.measure.entries import score_of
from compress.measure.statistics import change, latency, speedup
from compress.measure.timing import session
from compress.report.table import BLANK, Cell, Table, number, points, ratio
from compress.runtimes.base import Job
from compress.tasks.base import Task

NOTES = [
    '"Plain" is the same runtime with every layer that it can in int8, and no remedy tried.',
    "The SQNR is on the calibration images that were held apart. The other columns are on the scored images.",
    "Speeds are against the same runtime, side by side, on one thread at batch 1.",
]


def rows(
    model: nn.Module, corpus: Corpus, task: Task, chosen: Sequence[str], seconds: float
) -> Iterator[dict[str, Cell | str]]:
    card, example, images = card_of(model), example_for(model), corpus.quantisation_images(model)
    original, labels = score_of(model, task), task.predict(model)
    for runtime in chosen:
        with tempfile.TemporaryDirectory() as folder:
            job = Job(model, example, Path(folder), calibration=images)
            plain_job = job.changed(keep_answers=False, artefacts={})
            fp32, kept = (runtimes.build(job, runtime, precision) for precision in ("fp32", "int8"))
            plain = runtimes.build(plain_job, runtime, "int8")
            run = job.compiled(runtime, kept)
            score, plain_score = score_of(run, task), score_of(job.compiled(runtime, plain), task)
            same_label = BLANK
            if card.task == "classify":
                same = task.predict(run)[:, 0, 1] == labels[:, 0, 1]
                same_label = number(100 * same.double().mean().item(), 1)
            fp32_ms, plain_ms, ms = (each["samples_ms"] for each in session.measure([fp32, plain, kept], seconds))
        assert kept.agreement
        yield {
            "model": card.title,
            "runtime": runtime,
            f"fp32 {task.metric}": number(original.value, 1),
            "plain int8": number(plain_score.value, 1),
            "int8": number(score.value, 1),
            "against fp32": points(change(original, score)),
            "same label (%)": same_label,
            "SQNR (dB)": number(kept.agreement.sqnr_db, 1),
            "layers in float": number(len(kept.agreement.float_layers), 0),
            "ms": number(latency(ms).value),
            "speed against plain": ratio(speedup(plain_ms, ms)),
            "speed against fp32": ratio(speedup(fp32_ms, ms)),
        }


def main() -> None:
    parser = common.parser(__doc__, "int8")
    parser.add_argument("models", nargs="+", help="trained models' folders")
    parser.add_argument("--data", required=True)
    parser.add_argument("--split", help="by default the held-out one")
    parser.add_argument("--runtimes", nargs="+", default=runtimes.default_peers())
    parser.add_argument("--seconds", type=float, default=3, help="for each row's timing")
    arguments = parser.parse_args()
    corpus, records = Corpus(arguments.data), list[dict[str, Cell | str]]()
    split = arguments.split or corpus.dataset.held_out
    for model in map(compress.load, arguments.models):
        task = corpus.task(model, split)
        records += rows(model, corpus, task, arguments.runtimes, arguments.seconds)
    answer = f"On the {len(task):,} {split} images of {corpus.dataset.name}."
    common.publish(arguments.out, "int8 against fp32", answer, Table.of("int8", "int8", records, NOTES, keys=2))


if __name__ == "__main__":
    main()
