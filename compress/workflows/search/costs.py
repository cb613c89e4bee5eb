"""What each candidate step saves, and what it damages. Both are remembered on disk."""

import contextlib
import hashlib
import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from statistics import median

import platformdirs
import torch
from torch import Tensor, nn

from compress import machine, runtimes
from compress.card import card_of, example_for, preprocess_of
from compress.console import progress
from compress.errors import UserError
from compress.files import write_text
from compress.graph.trace import trace
from compress.measure.corpus import Corpus
from compress.measure.latency import Bench
from compress.measure.timing.loop import interleave
from compress.methods import Options, apply_method
from compress.methods.editor import Editor
from compress.methods.plan import Step, candidates
from compress.methods.refit import refit
from compress.runtimes.base import Job
from compress.store.folder import fingerprint
from compress.workflows.code import code_fingerprint
from compress.workflows.search.segment import Segment

FITTED, JUDGED = 0.1, 0.04  # of the calibration images: to refit each candidate on, and then to judge it on
Costs = dict[Step, float]


@cache
def _source_digest() -> str:
    """Of this whole package, since kernels, blocks, exporters and the refit all have a say in a cost."""
    files = sorted(Path(__file__).parents[2].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _remembered(key: object, measure: Callable[[], dict[str, float]]) -> dict[str, float]:
    digest = hashlib.sha256(repr((machine.describe(), _source_digest(), key)).encode()).hexdigest()[:32]
    path = platformdirs.user_cache_path("compress") / "search" / f"{digest}.json"
    with contextlib.suppress(OSError, ValueError):
        return json.loads(path.read_text())
    values = measure()
    with contextlib.suppress(OSError):
        write_text(path, json.dumps(values))
    return values


@dataclass
class Candidates:
    """The steps that each of a model's units could take."""

    model: nn.Module

    @cached_property
    def _survey(self) -> Editor:
        return Editor(self.model, example_for(self.model), Options(layers=("all",)))

    @cached_property
    def steps(self) -> dict[str, list[Step]]:
        return candidates(self._survey)

    def _take(self, step: Step) -> tuple[Editor, Segment] | None:
        try:
            editor = apply_method(self.model, step.method, self._survey.example, step.options())
        except UserError:  # such as widths that Micro cannot divide
            return None
        return editor, Segment(trace(editor.model, editor.example), step.layer)

    def _savings(self, what: str, key: object, cost: Callable[[list[Segment]], list[float]]) -> Costs:
        def measure(plain: Segment, steps: list[Step]) -> dict[str, float]:
            segments = {step.title: taken[1] for step in steps if (taken := self._take(step))}
            before, *after = cost([plain, *segments.values()])
            return {title: before - own for title, own in zip(segments, after, strict=True)}

        savings: Costs = {}
        for layer, steps in progress(self.steps.items(), what):
            plain = Segment(self._survey.graph, layer)
            found = _remembered((key, plain.signature, [step.title for step in steps]), partial(measure, plain, steps))
            savings |= {step: found[step.title] for step in steps if found.get(step.title, 0) > 0}
        return savings

    def macs_saved(self) -> Costs:
        def macs(segments: list[Segment]) -> list[float]:
            return [sum(op.macs for op in trace(segment, segment.example).ops) for segment in segments]

        return self._savings("Counting candidates", "macs", macs)

    def ms_saved(self, bench: Bench) -> Costs:
        """A unit's candidates are timed side by side, once for each distinct shape."""
        ((runtime, precision),) = bench.pairs()

        def milliseconds(segments: list[Segment]) -> list[float]:
            example = segments[0].example
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                jobs = [Job(each, example, Path(folder), bench.threads, example) for each in segments]
                engines = [runtimes.draft(job, runtime, precision).load() for job in jobs]
                calls = [partial(engine.run, example.numpy()) for engine in engines]
                return list(map(median, interleave(calls, 0.5)))

        return self._savings("Timing candidates", (runtime, precision, bench.threads), milliseconds)

    def _answers(self, model: nn.Module, images: Tensor) -> Tensor:
        """What matters of the outputs: a detector's scores, or a classifier's logits relative to each other."""
        outputs = model(images)
        return (
            outputs[:, :-4].sigmoid()
            if card_of(model).task == "detect"
            else outputs - outputs.mean(dim=1, keepdim=True)
        )

    @torch.no_grad()
    def damage(self, steps: list[Step], corpus: Corpus) -> Costs:
        """The relative squared change in the outputs on training images, once the nearby layers are refitted."""
        images = corpus.calibration(self.model)
        fitted, judged = images[: max(4, int(FITTED * len(images)))], images[-max(4, int(JUDGED * len(images))) :]
        truth = self._answers(self.model, judged)
        key = fingerprint(self.model), code_fingerprint(self.model), preprocess_of(self.model), corpus.fingerprint

        def measure(step: Step) -> dict[str, float]:
            if not (taken := self._take(step)):
                return {}
            editor, segment = taken
            refit(editor.model, self.model, {k: v for k, v in editor.lineage.items() if k in segment.layers}, fitted)
            return {
                "damage": ((self._answers(editor.model, judged) - truth).square().sum() / truth.square().sum()).item()
            }

        found = {
            step: _remembered((key, step), partial(measure, step)) for step in progress(steps, "Judging candidates")
        }
        return {step: values["damage"] for step, values in found.items() if values}
