"""A result with its statistics, for programs."""

from dataclasses import asdict
from typing import Any

from compress.measure import statistics
from compress.measure.statistics import Difference, Speedup
from compress.report import headline
from compress.report.analysis import Analysis, Timed, fastest
from compress.store.results import Entry, Timing

Json = dict[str, Any]


def _interval(interval: Speedup | Difference | None) -> Json | None:
    if interval is None:
        return None
    return {"value": interval.value, "low": interval.low, "high": interval.high, "verdict": interval.verdict}


def _artefact(analysis: Analysis, timed: Timed) -> Json:
    score = analysis.artefact_score(timed)
    names = timed.timing.model_dump(include={"model", "runtime", "precision"})
    return names | {"median_ms": timed.ms, "score": score.value if score else None}


def _gains(analysis: Analysis, timed: Timed | None) -> Json:
    gains: Json = {kind: _interval(speedup) for kind, speedup in analysis.gains_of(timed).items()}
    for kind, references in (analysis.references(timed) if timed else {}).items():
        if gains[kind] and (best := fastest(references)):
            runtimes = list(dict.fromkeys(each.timing.runtime for each in references))
            gains[kind] |= {"against": _artefact(analysis, best), "runtimes": runtimes}
    return gains


def _latency(analysis: Analysis, timing: Timing) -> Json:
    facts = timing.model_dump(exclude={"model", "samples_ms", "layers", "jackknife", "val"}, exclude_none=True)
    if timing.val:
        facts["val_score"] = timing.val.value
    if timed := analysis.timed.get((timing.model, timing.runtime, timing.precision)):
        facts |= {"median_ms": timed.ms, **statistics.spread(timing.samples_ms)}
        facts |= {"method_gain": _interval(analysis.method_gain(timed)), "broken": analysis.is_broken(timed)}
    return facts


def _model(analysis: Analysis, entry: Entry) -> Json:
    facts = entry.model_dump(mode="json", exclude={"runs"}, exclude_none=True) | analysis.scores(entry)
    if entry.runs:
        run = entry.runs[0]
        facts |= run.model_dump(include={"learning_rate", "distilled"}, exclude_none=True)
        facts["val_score"] = run.val.value if run.val else None
    return facts | {"score_difference": _interval(analysis.difference(analysis.reference, entry))}


def _timed_model(analysis: Analysis, entry: Entry) -> Json:
    return _model(analysis, entry) | {
        "latency": [_latency(analysis, timing) for timing in analysis.result.timings if timing.model == entry.name],
        "gains": {precision: _gains(analysis, analysis.lead(entry, precision)) for precision in analysis.precisions},
    }


def recommendation(analysis: Analysis, max_loss: float) -> Json | None:
    if (timed := headline.fastest_within(analysis, max_loss)) is None:
        return None
    return _artefact(analysis, timed) | {
        "max_loss": max_loss,
        "chosen_on": "val" if analysis.has_val else analysis.split or None,
        "confirmed": headline.is_confirmed(analysis, timed, max_loss),
        "comparisons": [
            asdict(each) | {"change": _interval(each.change)} for each in headline.comparisons(analysis, timed)
        ],
        "gains": _gains(analysis, timed),
    }


def as_json(analysis: Analysis) -> Json:
    result = analysis.result
    return {
        "date": result.date,
        "machine": result.machine.model_dump(),
        **(result.protocol.model_dump(exclude={"fingerprint"}) if result.protocol else {}),
        "reference": analysis.reference.name if analysis.reference else None,
        "models": [_timed_model(analysis, entry) for entry in analysis.models],
        "uncompressed": [_model(analysis, entry) for entry in result.uncompressed],
    }
