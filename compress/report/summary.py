"""The paper's table: each model's cost, accuracy and latency on every CPU. The plots are drawn from the same rows."""

from dataclasses import dataclass, field, replace

from compress.measure import statistics
from compress.measure.statistics import Difference, Speedup
from compress.report.analysis import NATIVE, Analysis, Timed
from compress.report.machines import Group
from compress.report.table import BLANK, MEGA, Cell, Record, Table, listed, number, signed
from compress.report.tables import skipped_notes
from compress.store.results import Entry

RUNTIME_TITLES = {"litert": "LiteRT", "onnxruntime": "ONNX Runtime", "openvino": "OpenVINO", "torch": "PyTorch"}
ALIKE, BROKEN, IN_FP32 = "†", "‡", "§"
MARKS = {
    ALIKE: "Cannot be told from what it is compared with.",
    BROKEN: "Lost its accuracy, so the row's score and gain are not its own.",
    IN_FP32: "In fp32, as that runtime had nothing faster that kept the accuracy.",
}
MARGIN = "95% CI"


def runtime_title(runtime: str) -> str:
    return RUNTIME_TITLES.get(runtime, runtime)


@dataclass(frozen=True)
class Accuracy:
    score: float
    change: Difference | None  # against the reference, paired


@dataclass(frozen=True)
class Speed:
    """Of one model at one precision, on one CPU."""

    native: Timed | None
    other: Timed | None  # the fastest of the other runtimes
    lead: Timed | None  # the one that stands for the model


@dataclass
class Row:
    name: str
    entry: Entry
    precision: str
    accuracy: Accuracy | None
    speeds: dict[str, Speed] = field(default_factory=dict)  # by machine


def accuracy_of(analysis: Analysis, entry: Entry, timed: Timed | None = None) -> Accuracy | None:
    """A quantised artefact's own, or else the model's mean over the seeds."""
    if entry.runs and (timed is None or timed.timing.precision == "fp32"):
        return Accuracy(analysis.scores(entry)[analysis.metric], analysis.difference(analysis.reference, entry))
    if timed is None or (own := analysis.artefact_score(timed)) is None:
        return None
    reference = analysis.model_score(analysis.reference) if analysis.reference else None
    return Accuracy(own.value, statistics.change(reference, own) if reference else None)


def _row(group: Group, analysis: Analysis, entry: Entry, precision: str) -> Row:
    """Scores are all from the main result, so that they are of the same images."""
    lead = analysis.lead(entry, precision)
    is_scored = analysis is group.main and (lead or precision == "fp32")
    return Row(group.name_of(entry), entry, precision, accuracy_of(analysis, entry, lead) if is_scored else None)


def rows(group: Group) -> list[Row]:
    """One for each precision and model."""
    found: dict[tuple[str, str], Row] = {}
    for machine, analysis in sorted(group.analyses.items(), key=lambda pair: pair[1] is not group.main):
        tried = {(timing.precision, timing.model) for timing in analysis.result.timings}
        for precision in analysis.precisions or ["fp32"]:
            for entry in analysis.models:
                if (precision, entry.name) in tried or not analysis.precisions:
                    row = found.setdefault((precision, group.name_of(entry)), _row(group, analysis, entry, precision))
                    native = analysis.timed.get((entry.name, NATIVE, precision))
                    other, lead = analysis.best_other(entry, precision), analysis.lead(entry, precision)
                    row.speeds[machine] = Speed(native, other, lead)
    return sorted(found.values(), key=lambda row: (row.precision != "fp32", row.precision))


def _peers(analysis: Analysis) -> list[str]:
    return list(dict.fromkeys(runtime for _, runtime, _ in analysis.timed if runtime != NATIVE))


def _gain_kind(analysis: Analysis) -> str:
    return "total" if _peers(analysis) else "method"


def _gain_cell(speedup: Speedup | None) -> Cell:
    if speedup is None:
        return BLANK
    mark = "" if speedup.verdict in ("faster", "slower") else ALIKE
    return Cell(f"{speedup.value:.2f}×", round(speedup.value, 4), mark)


def _speed_cells(analysis: Analysis, speed: Speed, precision: str) -> Record:
    native, other, peers, kind = speed.native, speed.other, _peers(analysis), _gain_kind(analysis)
    native_cell = number(native.ms)._replace(mark=BROKEN * analysis.is_broken(native)) if native else BLANK
    other_cell = number(other.ms)._replace(mark=IN_FP32 * (other.timing.precision != precision)) if other else BLANK
    return {
        "native (ms)": native_cell,
        f"{runtime_title(peers[0]) if len(peers) == 1 else 'best other'} (ms)": other_cell,
        f"{kind} gain": _gain_cell(analysis.gains_of(speed.lead)[kind]),
    }


def _accuracy_cells(accuracy: Accuracy | None, metric: str) -> Record:
    cells: Record = {f"{metric} (%)": number(accuracy.score if accuracy else None, 1), "change": BLANK, MARGIN: BLANK}
    if accuracy and (change := accuracy.change):
        mark = ALIKE * (change.verdict == "cannot be told apart")
        cells["change"] = Cell(signed(change.value), round(change.value, 4), mark)
        if change.has_interval:
            margin = change.high - change.value
            cells[MARGIN] = Cell(f"±{margin:.1f}", round(margin, 4))
    return cells


def _accuracy_note(analysis: Analysis, found: list[Row]) -> str:
    reference = analysis.reference
    if reference is None or not any(row.accuracy and row.accuracy.change for row in found):
        return ""
    score = analysis.scores(reference)[analysis.metric]
    note = f"Change: against {reference.name} in PyTorch ({score:.1f}), paired by image."
    if (seeds := max(len(entry.runs) for entry in analysis.models)) > 1:
        quantised = listed(row.precision for row in found if row.precision != "fp32")
        note += f" Scores are means of {seeds} seeds" + (
            f", but the first seed's in {quantised}." if quantised else "."
        )
    return note


def _speed_note(group: Group) -> str:
    choices: dict[str, list[str]] = {}  # the CPUs that had each choice of other runtimes
    for machine, analysis in group.analyses.items():
        if len(peers := _peers(analysis)) > 1:
            choices.setdefault(listed(map(runtime_title, peers)), []).append(group.titles[machine])
    clauses = [runtimes + f" on {listed(titles)}" * (len(choices) > 1) for runtimes, titles in choices.items()]
    note = f"Best other: the fastest of {'; '.join(clauses)}." if clauses else ""
    if any(map(_peers, group.analyses.values())):
        note += f" Total gain: against {group.main.baseline.name} on its best other runtime."
    return note.strip()


def _broken_note(group: Group) -> str:
    broken: dict[str, list[str]] = {}  # the models, by runtime and precision
    for machine, analysis in group.analyses.items():
        where = f" on {group.titles[machine]}" * (len(group.analyses) > 1)
        for (model, runtime, precision), timed in analysis.timed.items():
            if runtime != NATIVE and analysis.is_broken(timed):
                broken.setdefault(f"{runtime_title(runtime)} in {precision}{where}", []).append(model)
    clauses = [f"{setting} for {listed(models)}" for setting, models in broken.items()]
    return f"Left out for losing the accuracy: {'; '.join(clauses)}." if broken else ""


def _record(group: Group, row: Row, with_precision: bool) -> Record:
    record: Record = {"model": row.name, "precision": row.precision if with_precision else BLANK}
    record |= {"params (M)": number(row.entry.params, per=MEGA), "MACs (M)": number(row.entry.macs, per=MEGA)}
    record |= _accuracy_cells(row.accuracy, group.main.metric_title)
    for machine, title in group.titles.items():
        cells = _speed_cells(group.analyses[machine], row.speeds.get(machine, Speed(None, None, None)), row.precision)
        span = f"{title}: " if len(group.analyses) > 1 else ""
        record |= {span + heading: cell for heading, cell in cells.items()}
    return record


def table(group: Group) -> Table:
    analysis, found = group.main, rows(group)
    precisions = list(dict.fromkeys(row.precision for row in found))
    records = [_record(group, row, len(precisions) > 1) for row in found]
    marks = {cell.mark for record in records for cell in record.values() if isinstance(cell, Cell)}
    notes = [
        " ".join(f"{mark} {meaning}" for mark, meaning in MARKS.items() if mark in marks),
        " ".join(
            filter(None, (_accuracy_note(analysis, found), group.source_of_scores, _speed_note(group), group.key))
        ),
        _broken_note(group),
        *skipped_notes(timing for each in group.analyses.values() for timing in each.result.timings),
    ]
    title = f"Cost{f', {analysis.quality}' * bool(analysis.scored)} and latency in {listed(precisions)}"
    after_native = [heading for heading in records[0] if heading.endswith(("(ms)", "gain"))]
    tied = [MARGIN, *(heading for heading in after_native if not heading.endswith("native (ms)"))]
    several = len(precisions) > 1
    built = Table.of("summary", title, records, notes, 1 + several, tied, list(group.titles.values()))
    return replace(built, in_blocks=several)
