"""A result file with its statistics worked out."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean

from compress.measure import statistics
from compress.measure.statistics import Difference, Interval, Speedup
from compress.report.table import listed
from compress.store.results import BASELINE, METRICS, ORIGINAL, Entry, Result, Run, Score, Timing

NATIVE = "native"
BROKEN = 2.0  # the points that an artefact may lose against its own model, and still stand for that model


@dataclass(frozen=True)
class Timed:
    timing: Timing
    latency: Interval
    baseline: str  # of the measurement that it was part of

    @property
    def ms(self) -> float:
        return self.latency.value

    @property
    def key(self) -> tuple[str, str, str]:
        return self.timing.model, self.timing.runtime, self.timing.precision

    @property
    def title(self) -> str:
        return f"{self.timing.model} on {self.timing.runtime} in {self.timing.precision}"


def gain(before: Timed | None, after: Timed | None) -> Speedup | None:
    """Only samples that were taken side by side can be paired."""
    if before is None or after is None or before is after or before.baseline != after.baseline:
        return None
    return statistics.speedup(before.timing.samples_ms, after.timing.samples_ms)


def identity(entry: Entry) -> tuple[object, ...]:
    """What decides a model's latency. Its weights do not."""
    return entry.source, entry.form, entry.methods, entry.size, entry.params, entry.macs


def fastest(candidates: Iterable[Timed]) -> Timed | None:
    return min(candidates, key=lambda timed: timed.ms, default=None)


@dataclass(frozen=True)
class Analysis:
    result: Result
    # By model, where one machine's separate measurements are read together. By default, all have the first model.
    baselines: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def timed(self) -> dict[tuple[str, str, str], Timed]:
        """By model, runtime and precision."""
        return {
            (timing.model, timing.runtime, timing.precision): Timed(
                timing, statistics.latency(timing.samples_ms), self.baseline_of(timing.model).name
            )
            for timing in self.result.timings
            if timing.samples_ms
        }

    @property
    def models(self) -> list[Entry]:
        return self.result.models

    @cached_property
    def by_name(self) -> dict[str, Entry]:
        return {entry.name: entry for entry in self.models}

    @property
    def baseline(self) -> Entry:
        return self.models[0]

    def baseline_of(self, model: str) -> Entry:
        return self.by_name[self.baselines.get(model, self.baseline.name)]

    @property
    def subject(self) -> str:
        return self.baseline.source + (f" on {self.result.protocol.data}" if self.result.protocol else "")

    @property
    def scored(self) -> list[Entry]:
        return [entry for entry in self.models if entry.runs]

    @property
    def metric(self) -> str:
        return self.result.protocol.metric if self.result.protocol else ""

    @property
    def metric_title(self) -> str:
        return METRICS.get(self.metric, "")

    @property
    def quality(self) -> str:
        """What the metric is a measure of."""
        return "agreement with the original" if self.metric == "agreement" else "accuracy"

    @property
    def split(self) -> str:
        """That scores are reported on."""
        return self.result.protocol.split if self.result.protocol else ""

    @property
    def precisions(self) -> list[str]:
        return list(dict.fromkeys(precision for *_, precision in self.timed))

    def runtimes(self, precision: str) -> list[str]:
        return list(dict.fromkeys(timing.runtime for timing in self.result.timings if timing.precision == precision))

    # Accuracy

    @cached_property
    def has_val(self) -> bool:
        """If not, choices can only be made on the split that is reported."""
        entries = [*self.scored, *self.result.uncompressed]
        return bool(entries) and all(run.val for entry in entries for run in entry.runs)

    def scores(self, entry: Entry) -> dict[str, float]:
        """In PyTorch, as means over the seeds."""
        names = [name for name in METRICS if entry.runs and all(name in run.scores for run in entry.runs)]
        return {name: fmean(run.scores[name] for run in entry.runs) for name in names}

    def model_score(self, entry: Entry, *, to_choose: bool = False) -> Score | None:
        """In PyTorch, of the weights that were timed, which are the first seed's. `to_choose` asks for val's."""
        if not entry.runs:
            return None
        run = entry.runs[0]
        return run.val if to_choose and self.has_val else Score(value=run.scores[self.metric], jackknife=run.jackknife)

    def artefact_score(self, timed: Timed, *, to_choose: bool = False) -> Score | None:
        """An fp32 artefact takes from its model what was not recorded of itself. A quantised one never does."""
        timing = timed.timing
        if to_choose and self.has_val:
            own = timing.val
        else:
            own = None if timing.score is None else Score(value=timing.score, jackknife=timing.jackknife)
        if timing.precision == "fp32":
            model = self.model_score(self.by_name[timing.model], to_choose=to_choose)
            if own is None or (model and not own.jackknife and math.isclose(own.value, model.value, abs_tol=0.01)):
                return model
        return own

    def is_broken(self, timed: Timed) -> bool:
        """Whether it clearly lost its model's accuracy. Doubt counts for it: dropping a sound peer inflates a gain."""
        model = self.model_score(self.by_name[timed.timing.model], to_choose=True)
        artefact = self.artefact_score(timed, to_choose=True)
        if model is None or artefact is None:
            return False
        change = statistics.change(model, artefact)
        return change.value < -BROKEN and change.high < 0

    def _original_by_its_score(self) -> list[Entry]:
        """A study's result may know the original only by the score that its baseline started from."""
        baseline = self.baseline
        if self.result.uncompressed or self.has_val or baseline.name != BASELINE or not baseline.runs:
            return []
        if (start := baseline.runs[0].start) is None:
            return []
        run = Run(seed=0, scores={self.metric: start}, jackknife=[])
        return [baseline.model_copy(update={"name": ORIGINAL, "runs": [run], "weights": None})]

    @cached_property
    def uncompressed(self) -> list[Entry]:
        """The scored models that have had no method applied which the baseline has not."""
        entries = [*self.models, *self.result.uncompressed, *self._original_by_its_score()]
        return [entry for entry in entries if entry.runs and entry.methods in ((), self.baseline.methods)]

    def best_uncompressed(self, *, to_choose: bool) -> Entry | None:
        scores = [(entry, self.model_score(entry, to_choose=to_choose)) for entry in self.uncompressed]
        return max(scores, key=lambda pair: pair[1].value if pair[1] else 0)[0] if scores else None

    @cached_property
    def reference(self) -> Entry | None:
        """What every loss of accuracy is measured against."""
        return self.best_uncompressed(to_choose=True)

    def difference(self, before: Entry | None, after: Entry) -> Difference | None:
        if before is None or before is after or not (before.runs and after.runs):
            return None
        return statistics.difference(before.runs, after.runs, self.metric)

    # Speed

    def peers(self, entry: Entry, precision: str) -> list[Timed]:
        """The model on the runtimes other than native, at this precision or in fp32, where it kept its accuracy."""
        return [
            timed
            for (model, runtime, own), timed in self.timed.items()
            if model == entry.name and runtime != NATIVE and own in (precision, "fp32") and not self.is_broken(timed)
        ]

    def untimed_references(self, precision: str) -> str:
        """A sentence for a result in which a gain could only be measured against quantised peers."""
        untimed = [runtime for runtime in self.runtimes(precision) if runtime not in (NATIVE, *self.runtimes("fp32"))]
        return f"Not timed, and possibly faster: {listed(untimed)} in fp32." if untimed else ""

    def best_other(self, entry: Entry, precision: str) -> Timed | None:
        return fastest(self.peers(entry, precision))

    def lead(self, entry: Entry, precision: str) -> Timed | None:
        """The timing that stands for a model at this precision: native's, or else the best there is."""
        sound = [timed for timed in self.peers(entry, precision) if timed.timing.precision == precision]
        native = self.timed.get((entry.name, NATIVE, precision))
        return native if native and not self.is_broken(native) else fastest(sound)

    def references(self, timed: Timed) -> dict[str, list[Timed]]:
        """For each kind of gain, the artefacts that it is measured against. The fastest of them counts."""
        model, runtime, precision = timed.key
        baseline = self.baseline_of(model)
        alike = self.timed.get((baseline.name, runtime, precision))
        return {
            "method": [alike] if alike and not self.is_broken(alike) else [],
            "runtime": self.peers(self.by_name[model], precision) if runtime == NATIVE else [],
            "total": self.peers(baseline, precision),
        }

    def gains_of(self, timed: Timed | None) -> dict[str, Speedup | None]:
        if timed is None or self.is_broken(timed):
            return dict.fromkeys(("method", "runtime", "total"))
        return {kind: gain(fastest(references), timed) for kind, references in self.references(timed).items()}

    def method_gain(self, timed: Timed | None) -> Speedup | None:
        return self.gains_of(timed)["method"]

    def gains(self, entry: Entry, precision: str) -> dict[str, Speedup | None]:
        return self.gains_of(self.lead(entry, precision))
