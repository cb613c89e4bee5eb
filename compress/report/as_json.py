"""A result with its statistics, for programs."""

from dataclasses import asdict
from typing import Any

from compress.measure import statistics
from compress.measure.statistics import Difference, Speedup
from compress.report import headline
from compress.report.reading import Reading, Timed, fastest
from compress.store.results import Entry, Timing

Json = dict[str, Any]


def _interval(interval: Speedup | Difference | None) -> Json | None:
    if interval is None:
        return None
    return {"value": interval.value, "low": interval.low, "high": interval.high, "verdict": interval.verdict}


def _artefact(reading: Reading, timed: Timed) -> Json:
    score = reading.artefact_score(timed)
    names = timed.timing.model_dump(include={"model", "runtime", "precision"})
    return names | {"median_ms": timed.ms, "score": score.value if score else None}


def _gains(reading: Reading, timed: Timed | None) -> Json:
    gains: Json = {kind: _interval(speedup) for kind, speedup in reading.gains_of(timed).items()}
    for kind, references in (reading.references(timed) if timed else {}).items():
        if gains[kind] and (best := fastest(references)):
            runtimes = list(dict.fromkeys(each.timing.runtime for each in references))
            gains[kind] |= {"against": _artefact(reading, best), "runtimes": runtimes}
    return gains


def _latency(reading: Reading, timing: Timing) -> Json:
    facts = timing.model_dump(exclude={"model", "samples_ms", "layers", "jackknife", "val"}, exclude_none=True)
    if timing.val:
        facts["val_score"] = timing.val.value
    if timed := reading.timed.get((timing.model, timing.runtime, timing.precision)):
        facts |= {"median_ms": timed.ms, **statistics.spread(timing.samples_ms)}
        facts |= {"method_gain": _interval(reading.method_gain(timed)), "broken": reading.is_broken(timed)}
    return facts


def _model(reading: Reading, entry: Entry) -> Json:
    facts = entry.model_dump(mode="json", exclude={"runs"}, exclude_none=True) | reading.scores(entry)
    if entry.runs:
        run = entry.runs[0]
        facts |= run.model_dump(include={"learning_rate", "distilled"}, exclude_none=True)
        facts["val_score"] = run.val.value if run.val else None
    return facts | {"score_difference": _interval(reading.difference(reading.reference, entry))}


def _timed_model(reading: Reading, entry: Entry) -> Json:
    return _model(reading, entry) | {
        "latency": [_latency(reading, timing) for timing in reading.result.timings if timing.model == entry.name],
        "gains": {precision: _gains(reading, reading.lead(entry, precision)) for precision in reading.precisions},
    }


def recommendation(reading: Reading, max_loss: float) -> Json | None:
    if (timed := headline.fastest_within(reading, max_loss)) is None:
        return None
    return _artefact(reading, timed) | {
        "max_loss": max_loss,
        "chosen_on": "val" if reading.has_val else reading.split or None,
        "confirmed": headline.is_confirmed(reading, timed, max_loss),
        "comparisons": [
            asdict(each) | {"change": _interval(each.change)} for each in headline.comparisons(reading, timed)
        ],
        "gains": _gains(reading, timed),
    }


def as_json(reading: Reading) -> Json:
    result = reading.result
    return {
        "date": result.date,
        "machine": result.machine.model_dump(),
        **(result.protocol.model_dump(exclude={"fingerprint"}) if result.protocol else {}),
        "reference": reading.reference.name if reading.reference else None,
        "models": [_timed_model(reading, entry) for entry in reading.models],
        "uncompressed": [_model(reading, entry) for entry in result.uncompressed],
    }
