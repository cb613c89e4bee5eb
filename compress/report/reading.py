"""A result file with its statistics worked out."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

from compress.measure import statistics
from compress.measure.statistics import Difference, Interval, Speedup
from compress.store.results import Entry, Result, Timing

NATIVE = "native"
METRICS = {
    "top1": "top-1",
    "top5": "top-5",
    "map50": "mAP50",
    "map": "mAP50–95",
    "map_voc07": "VOC07",
    "map_voc": "VOC",
}


@dataclass(frozen=True)
class Timed:
    timing: Timing
    latency: Interval

    @property
    def ms(self) -> float:
        return self.latency.value


def gain(before: Timed | None, after: Timed | None) -> Speedup | None:
    if before is None or after is None or before is after:
        return None
    return statistics.speedup(before.timing.samples_ms, after.timing.samples_ms)


def identity(entry: Entry) -> tuple[object, ...]:
    """What decides a model's latency. Its weights do not."""
    return entry.source, entry.form, entry.methods, entry.size, entry.params, entry.macs


def _fastest(candidates: Iterable[Timed]) -> Timed | None:
    return min(candidates, key=lambda timed: timed.ms, default=None)


def _plain(interval: Speedup | Difference | None) -> dict[str, Any] | None:
    return asdict(interval) | {"verdict": interval.verdict} if interval else None


@dataclass(frozen=True)
class Reading:
    result: Result

    @cached_property
    def timed(self) -> dict[tuple[str, str, str], Timed]:
        """By model, runtime and precision."""
        timings = (timing for timing in self.result.timings if timing.samples_ms)
        return {(t.model, t.runtime, t.precision): Timed(t, statistics.latency(t.samples_ms)) for t in timings}

    @property
    def models(self) -> list[Entry]:
        return self.result.models

    @property
    def baseline(self) -> Entry:
        return self.models[0]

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
    def precisions(self) -> list[str]:
        return list(dict.fromkeys(precision for *_, precision in self.timed))

    def runtimes(self, precision: str) -> list[str]:
        return list(dict.fromkeys(timing.runtime for timing in self.result.timings if timing.precision == precision))

    def best_other(self, entry: Entry, precision: str) -> Timed | None:
        keys = ((entry.name, runtime, precision) for runtime in self.runtimes(precision) if runtime != NATIVE)
        return _fastest(self.timed[key] for key in keys if key in self.timed)

    def lead(self, entry: Entry, precision: str) -> Timed | None:
        """The timing that stands for a model: native's, or else the best there is."""
        return self.timed.get((entry.name, NATIVE, precision)) or self.best_other(entry, precision)

    def method_gain(self, timed: Timed | None) -> Speedup | None:
        if timed is None:
            return None
        return gain(self.timed.get((self.baseline.name, timed.timing.runtime, timed.timing.precision)), timed)

    def gains(self, entry: Entry, precision: str) -> dict[str, Speedup | None]:
        lead = self.lead(entry, precision)
        return {
            "method": self.method_gain(lead),
            "runtime": gain(self.best_other(entry, precision), lead),
            "total": gain(self.best_other(self.baseline, precision), lead),
        }

    def scores(self, entry: Entry) -> dict[str, float]:
        """Means over the seeds."""
        names = [name for name in METRICS if entry.runs and name in entry.runs[0].scores]
        return {name: fmean(run.scores[name] for run in entry.runs) for name in names}

    def score(self, entry: Entry, timed: Timed | None) -> float | None:
        """At fp32 the mean over the seeds. Quantised, that of the artefact itself, which is the first seed's."""
        if timed and timed.timing.precision != "fp32":
            return timed.timing.score
        return self.scores(entry).get(self.metric)

    def difference(self, before: Entry, after: Entry) -> Difference | None:
        comparable = before is not after and len(before.runs) == len(after.runs) > 0
        return statistics.difference(before.runs, after.runs, self.metric) if comparable else None

    def fastest_within(self, loss: float) -> tuple[Entry, Timed] | None:
        """Among all runtimes and precisions. Without scores, the fastest of all."""
        floor, entries = self.score(self.baseline, None), {entry.name: entry for entry in self.models}

        def good(timed: Timed) -> bool:
            score = self.score(entries[timed.timing.model], timed)
            return floor is None or (score is not None and score >= floor - loss)

        best = _fastest(filter(good, self.timed.values()))
        return (entries[best.timing.model], best) if best else None

    def _latency_json(self, timing: Timing) -> dict[str, Any]:
        facts = timing.model_dump(exclude={"model", "samples_ms", "layers"}, exclude_none=True)
        if timed := self.timed.get((timing.model, timing.runtime, timing.precision)):
            facts |= {"median_ms": timed.ms, **statistics.spread(timing.samples_ms)}
            facts |= {"method_gain": _plain(self.method_gain(timed))}
        return facts

    def as_json(self) -> dict[str, Any]:
        models = [
            entry.model_dump(mode="json", exclude={"runs"}, exclude_none=True)
            | self.scores(entry)
            | {
                "score_difference": _plain(self.difference(self.baseline, entry)),
                "latency": [self._latency_json(timing) for timing in self.result.timings if timing.model == entry.name],
                "gains": {
                    precision: {kind: _plain(value) for kind, value in self.gains(entry, precision).items()}
                    for precision in self.precisions
                },
            }
            for entry in self.models
        ]
        protocol = self.result.protocol.model_dump() if self.result.protocol else {}
        return {"date": self.result.date, "machine": self.result.machine.model_dump(), **protocol, "models": models}
