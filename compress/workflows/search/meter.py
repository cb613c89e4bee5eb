"""Compiling whole models, and timing each beside the original."""

from dataclasses import dataclass, field
from pathlib import Path
from tempfile import mkdtemp

from torch import nn

from compress import runtimes
from compress.card import Record, example_for
from compress.console import hushed
from compress.graph.counts import count
from compress.measure import statistics
from compress.measure.timing import session
from compress.runtimes.artefact import Artefact
from compress.runtimes.base import Compiled, Job, Unsupported
from compress.store.results import Layer
from compress.workflows.search.subject import Subject

SECONDS = 4.0  # for each pair


class Cost(Record):
    share: float  # of the original's, at the same precision
    at_most: float  # the far end of its interval
    original: float  # in ms or MACs

    @property
    def amount(self) -> float:
        return self.share * self.original


@dataclass
class Meter:
    subject: Subject
    runtime: str
    threads: int
    folder: Path
    _jobs: dict[tuple[bool, str], Job] = field(default_factory=dict)  # the original's, and the latest other model's

    def _job(self, model: nn.Module, precision: str) -> Job:
        key = model is self.subject.original, precision
        if key not in self._jobs or self._jobs[key].given is not model:
            calibration = self.subject.calibration(model) if precision == "int8" else None
            self._jobs[key] = Job(model, example_for(model), Path(mkdtemp(dir=self.folder)), self.threads, calibration)
        return self._jobs[key]

    def _build(self, job: Job, precision: str) -> Artefact:
        with hushed():
            return runtimes.build(job, self.runtime, precision)

    def _beside_original(self, artefact: Artefact, precision: str) -> Cost:
        original = self._build(self._job(self.subject.original, precision), precision)
        before, after = session.measure([original, artefact], SECONDS)
        if skipped := before.get("skipped") or after.get("skipped"):
            raise Unsupported(skipped)
        gain = statistics.speedup(before["samples_ms"], after["samples_ms"])
        return Cost(share=1 / gain.value, at_most=1 / gain.low, original=statistics.latency(before["samples_ms"]).value)

    def compiled(self, model: nn.Module, precision: str) -> Compiled:
        job = self._job(model, precision)
        return job.compiled(self.runtime, self._build(job, precision))

    def time(self, model: nn.Module, precision: str, against: str | None = None) -> Cost:
        """As it would be deployed. The original runs at the same precision, unless `against` names another."""
        return self._beside_original(self._build(self._job(model, precision), precision), against or precision)

    def time_draft(self, model: nn.Module, precision: str) -> Cost:
        """For a model whose weights are not final, and so say nothing of the layers that int8 must leave in float."""
        return self._beside_original(runtimes.draft(self._job(model, precision), self.runtime, precision), precision)

    def count(self, model: nn.Module) -> Cost:
        before, after = (count(each, example_for(each)).macs for each in (self.subject.original, model))
        return Cost(share=after / before, at_most=after / before, original=before)

    def profile(self, precision: str) -> list[Layer]:
        """Of the original's kernels. Only native has one."""
        if self.runtime != "native":
            return []
        from compress.runtimes.native.profile import profile

        with hushed():
            return profile(self._job(self.subject.original, precision), precision)
