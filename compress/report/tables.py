"""The tables that give the detail of a result, and those of the smaller commands."""

from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from compress.measure import statistics
from compress.report.analysis import BROKEN, Analysis, Timed, fastest
from compress.report.table import BLANK, MEGA, Cell, Record, Table, counted, number, points, ratio
from compress.store.results import METRICS, Entry, Layer, Timing


def conditions(analysis: Analysis, *, machine: str | None = None) -> str:
    """`machine` stands in for the name of the result's own."""
    result, size = analysis.result, "×".join(map(str, analysis.baseline.size))
    form = f" ({analysis.baseline.form} form)" if analysis.baseline.form else ""
    parts = [f"{analysis.baseline.source}{form} at {size} px"]
    if protocol := result.protocol:
        parts += [f"scored on {protocol.images:,} {protocol.split} images of {protocol.data}", protocol.schedule]
    if result.timings:
        first = result.timings[0]
        parts.append(f"batch {first.batch} on {counted(first.threads, 'thread')} of {machine or result.machine.name}")
    for baseline in dict.fromkeys(analysis.baselines.values()):
        if baseline != analysis.baseline.name:
            apart = ", ".join(name for name, own in analysis.baselines.items() if own == baseline)
            parts.append(f"measured separately, with gains against {baseline}: {apart}")
    return "; ".join(filter(None, parts)) + "."


def skipped_notes(timings: Iterable[Timing]) -> list[str]:
    return list(dict.fromkeys(f"No {timing.runtime} time: {timing.skipped}" for timing in timings if timing.skipped))


def score_cell(analysis: Analysis, timed: Timed | None) -> Cell:
    score = analysis.artefact_score(timed) if timed else None
    cell = number(score.value if score else None, 1)
    return cell._replace(text=f"{cell.text} broken") if timed and analysis.is_broken(timed) else cell


def comparison(analysis: Analysis, precision: str) -> Table:
    records, any_broken = [], False
    scores = {runtime: f"{runtime} {analysis.metric_title}" for runtime in analysis.runtimes(precision)}
    for entry in analysis.models:
        lead = analysis.lead(entry, precision)
        record: Record = {
            "model": entry.name,
            "params (M)": number(entry.params, per=MEGA),
            "MACs (M)": number(entry.macs, per=MEGA),
        }
        for runtime, score in scores.items():
            timed = analysis.timed.get((entry.name, runtime, precision))
            record[f"{runtime} (ms)"] = number(timed.ms if timed else None)
            record[score] = score_cell(analysis, timed)
            any_broken |= bool(timed and analysis.is_broken(timed))
        records.append(record | {"decoding (ms)": number(lead.timing.decode_ms if lead else None)})
    notes = skipped_notes(timing for timing in analysis.result.timings if timing.precision == precision)
    if any_broken:
        notes.append(
            f"Broken: it scores over {BROKEN:g} points below its own model on "
            f"{'val' if analysis.has_val else analysis.split}, so it is in no gain and is never recommended."
        )
    return Table.of(f"comparison-{precision}", f"Each runtime, {precision}", records, notes, tied=scores.values())


def _references_note(analysis: Analysis, precision: str) -> str:
    """Which artefact each gain is of, and which it is against."""
    pairs: dict[str, dict[str, list[str]]] = {"method": {}, "runtime": {}, "total": {}}
    for entry in analysis.models:
        if (lead := analysis.lead(entry, precision)) is None:
            continue
        for kind, references in analysis.references(lead).items():
            if (best := fastest(references)) and best is not lead:
                against = f"{best.timing.runtime} in {best.timing.precision}" if kind == "runtime" else best.title
                pairs[kind].setdefault(f"{lead.timing.runtime} against {against}", []).append(entry.name)
    sentences = []
    for kind, models_by_pair in pairs.items():
        several = len(models_by_pair) > 1
        clauses = [pair + f" for {', '.join(models)}" * several for pair, models in models_by_pair.items()]
        if clauses:
            sentences.append(f"{kind.capitalize()}: {'; '.join(clauses)}.")
    return " ".join(sentences)


def gains(analysis: Analysis, precision: str) -> Table:
    records: list[Record] = [
        {"model": entry.name}
        | {f"{kind} gain": ratio(value) for kind, value in analysis.gains(entry, precision).items()}
        for entry in analysis.models
    ]
    peers = [timed.timing for entry in analysis.models for timed in analysis.peers(entry, precision)]
    settings = ", ".join(dict.fromkeys(f"{timing.runtime} in {timing.precision}" for timing in peers))
    notes = [_references_note(analysis, precision)]
    if peers:
        notes.append(f"Runtime and total gains are against the fastest of: {settings}.")
        notes.append(analysis.untimed_references(precision))
    return Table.of(f"gains-{precision}", f"Speed-ups, {precision}", records, [*notes, "In brackets, 99% intervals."])


def _all_scored(analysis: Analysis) -> list[Entry]:
    return [*analysis.scored, *(entry for entry in analysis.uncompressed if entry.name not in analysis.by_name)]


def training(analysis: Analysis) -> Table:
    records: list[Record] = []
    for entry in _all_scored(analysis):
        run, starts = entry.runs[0], [run.start for run in entry.runs if run.start is not None]
        record: Record = {
            "weights": entry.weights or BLANK,
            "epochs": number(len(run.history) or None, 0),
            "learning rate": Cell(f"{run.learning_rate:.3g}", run.learning_rate) if run.learning_rate else BLANK,
            "distilled": BLANK if run.distilled is None else "yes" if run.distilled else "no",
            f"{analysis.metric_title} before": number(fmean(starts) if starts else None, 1),
        }
        if any(cell != BLANK for cell in record.values()):
            records.append({"model": entry.name, **record})
    return Table.of("training", "Training", records)


def _alike(analysis: Analysis, entry: Entry) -> list[str]:
    """The models whose scores cannot be told from this one's."""
    differences = {other.name: analysis.difference(other, entry) for other in _all_scored(analysis)}
    return [name for name, each in differences.items() if each and each.verdict == "cannot be told apart"]


def accuracy(analysis: Analysis) -> Table:
    records, metric = [], analysis.metric_title
    for entry in _all_scored(analysis):
        vals = [run.val.value for run in entry.runs if run.val]
        record: Record = {"model": entry.name}
        if analysis.split != "val":
            record[f"val {metric}"] = number(fmean(vals) if vals else None, 1)
        record |= {METRICS[name]: number(value, 1) for name, value in analysis.scores(entry).items()}
        record[f"{metric} change"] = points(analysis.difference(analysis.reference, entry))
        records.append(record | {"cannot be told from": ", ".join(_alike(analysis, entry)) or BLANK})
    notes, seeds = [], len(analysis.scored[0].runs)
    if analysis.reference and len(records) > 1:
        chosen_on = "val" if analysis.has_val else f"{analysis.split}, as this result has no val scores"
        chance = f"images and {seeds} seeds" if seeds > 1 else "images; one seed cannot show its own"
        notes.append(
            f"Changes are against {analysis.reference.name}, the best uncompressed model on {chosen_on}. "
            f"In brackets, paired 95% intervals for the chance in the held-out {chance}."
        )
    return Table.of("accuracy", f"{analysis.quality.capitalize()} in PyTorch on {analysis.split} (%)", records, notes)


def per_class(analysis: Analysis) -> Table:
    records: list[Record] = [
        {"class": name}
        | {
            f"{entry.name} AP50": number(fmean(run.scores["ap50"][name] for run in entry.runs), 1)
            for entry in analysis.scored
        }
        for name in analysis.scored[0].runs[0].scores.get("ap50", ())
    ]
    return Table.of("classes", "Average precision by class (%)", records)


def published(analysis: Analysis) -> Table:
    records, notes = list[Record](), dict[str, None]()
    for entry in analysis.models:
        if paper := entry.published:
            records.append(
                {
                    "model": entry.name,
                    "params (M)": number(entry.params, per=MEGA),
                    "published params": number(paper.params_m),
                    "counting": paper.convention,
                    "MACs (M)": number(entry.conventions[paper.convention], per=MEGA),
                    "published MACs": number(paper.macs_m),
                    analysis.metric_title: number(analysis.scores(entry).get(analysis.metric), 2),
                    "published score": number(paper.score, 2),
                    "published ms": number(paper.ms),
                }
            )
            notes[f"Published, not measured here: {paper.source}."] = None
    return Table.of("published", "Beside the published figures", records, notes)


def latency(analyses: dict[str, Analysis]) -> Table:
    """Every timing of every machine."""
    records: list[Record] = []
    for machine, analysis in analyses.items():
        for (model, runtime, precision), timed in analysis.timed.items():
            timing, spread, gain = timed.timing, statistics.spread(timed.timing.samples_ms), analysis.method_gain(timed)
            agreement = timing.agreement
            used = f" (ran as {timing.precision_used})" if timing.precision_used not in (None, precision) else ""
            records.append(
                {
                    "CPU": machine if len(analyses) > 1 else BLANK,
                    "model": model,
                    "runtime": runtime,
                    "precision": precision + used,
                    "median (ms)": number(timed.ms),
                    "score": score_cell(analysis, timed),
                    "p90": number(spread["p90_ms"]),
                    "p99": number(spread["p99_ms"]),
                    "mean of 100": number(spread["mean100_ms"]),
                    "method gain": ratio(gain),
                    "memory (MB)": number(timing.peak_bytes, 1, MEGA),
                    "file (MB)": number(timing.file_bytes, 1, MEGA),
                    "labels kept (%)": number(agreement.top1 if agreement else None, 0),
                    "SQNR (dB)": number(agreement.sqnr_db if agreement else None, 1),
                    "float layers": number(len(agreement.float_layers) if agreement else None, 0),
                }
            )
    return Table.of("latency", "Latency in detail", records, keys=3 + (len(analyses) > 1), tied=["score"])


def profile(layers: Sequence[Layer], peak_macs_per_ms: float) -> Table:
    records: list[Record] = [
        {
            "layers": " … ".join(dict.fromkeys((layer.layers[0], layer.layers[-1]))),
            "operators": layer.operators,
            "MACs (M)": number(layer.macs, 2, MEGA),
            "ms": number(layer.ms, 3),
            "% of peak": number(100 * layer.macs / layer.ms / peak_macs_per_ms, 0),
        }
        for layer in layers
    ]
    total, floor = sum(layer.ms for layer in layers), sum(layer.macs for layer in layers) / peak_macs_per_ms
    note = f"{total:.2f} ms, against {floor:.2f} ms at the measured peak of {peak_macs_per_ms / MEGA:.0f} GMAC/s."
    return Table.of("profile", "Native kernels", records, [note])


def layers(found: Sequence[dict[str, Any]]) -> Table:
    reasons = dict.fromkeys(layer["skipped"] for layer in found if layer["skipped"])
    marks = {reason: f" ({place})" for place, reason in enumerate(reasons, start=1)}
    records: list[Record] = [
        {
            "layer": layer["name"],
            "role": layer["role"] + marks.get(layer["skipped"], ""),
            "channels": f"{layer['inputs']}→{layer['outputs']}",
            "params": number(layer["params"], 0),
            "MACs (M)": number(layer["macs"], 1, MEGA),
            "share (%)": number(100 * layer["share"], 1),
        }
        for layer in found
    ]
    notes = [f"{mark.strip()} Skipped: {reason}." for reason, mark in marks.items()]
    return Table.of("layers", "Layers", records, ["Layers that expand or project can be swapped.", *notes])


def scores(found: dict[str, Any], title: str) -> Table:
    named = {METRICS[name]: found[name] for name in METRICS if name in found}
    named |= {f"AP50 of {name}": value for name, value in found.get("ap50", {}).items()}
    return Table.of("scores", title, [{"score": name, "%": number(value, 1)} for name, value in named.items()])


def predictions(found: Sequence[dict[str, Any]]) -> Table:
    records: list[Record] = [
        {
            "image": image["image"],
            "label": answer.get("label", "nothing found"),
            "score": number(answer.get("score"), 2),
            "left, top, right, bottom": ", ".join(f"{edge:.0f}" for edge in answer.get("box", ())) or BLANK,
        }
        for image in found
        for answer in image.get("boxes", [image]) or [{}]
    ]
    return Table.of("predictions", "Predictions", records)


def in_detail(analysis: Analysis) -> list[Table]:
    timed = [make(analysis, precision) for precision in analysis.precisions for make in (comparison, gains)]
    scored = [accuracy(analysis), per_class(analysis), training(analysis)] if analysis.scored else []
    return [*timed, *scored, published(analysis)]
