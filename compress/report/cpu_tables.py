"""The tables that set CPUs side by side."""

from itertools import permutations

import numpy as np
import pandas as pd

from compress.report import tables
from compress.report.analysis import gain
from compress.report.machines import Group
from compress.report.table import Record, Table, number, ratio

MOST_CHANGES = 3  # of rank, that are spelt out


def _changes_of_rank(group: Group, runtime: str, precision: str) -> list[str]:
    """A pair counts as changing places only if each order is beyond doubt on some machine."""
    wins: dict[tuple[str, str], str] = {}  # where the first of a pair beats the second
    titles = group.titles
    for machine, models in group.timings(runtime, precision).items():
        for (first, (_, own)), (second, (_, other)) in permutations(models.items(), 2):
            if (lead := gain(other, own)) and lead.verdict == "faster":
                wins.setdefault((first, second), titles[machine])
    return [
        f"On {runtime} in {precision}, {a} beats {b} on {wins[a, b]}, and loses to it on {wins[b, a]}."
        for a, b in wins
        if a < b and (b, a) in wins
    ]


def method_gains(group: Group) -> Table:
    records: dict[tuple[str, str, str], Record] = {}
    titles, changes = group.titles, []
    for runtime, precision in group.settings:
        changes += _changes_of_rank(group, runtime, precision)
        for machine, models in group.timings(runtime, precision).items():
            for name, (_, timed) in models.items():
                if speedup := group.analyses[machine].method_gain(timed):
                    keys: Record = {"model": name, "runtime": runtime, "precision": precision}
                    records.setdefault((name, runtime, precision), keys)[f"{titles[machine]}: gain"] = ratio(speedup)
    notes = changes[:MOST_CHANGES] or ["No two models clearly change places between these CPUs."]
    if len(changes) > MOST_CHANGES:
        notes.append(f"In all, {len(changes)} pairs change places.")
    title = "Speed-up over each CPU's own baseline"
    return Table.of("cpu-gains", title, list(records.values()), notes, keys=3, spans=list(titles.values()))


def _costs(group: Group) -> pd.DataFrame:
    titles = group.titles
    rows = [
        (titles[machine], f"{runtime}, {precision}", name, entry.macs, timed.ms)
        for runtime, precision in group.settings
        for machine, models in group.timings(runtime, precision).items()
        for name, (entry, timed) in models.items()
    ]
    return pd.DataFrame(rows, columns=["cpu", "runtime", "model", "macs", "ms"])


def macs_as_a_guide(group: Group) -> Table:
    costs, records = _costs(group), list[Record]()
    by_setting = costs.groupby(["cpu", "runtime"], sort=False)
    models, macs, ms = (costs[column].to_numpy() for column in ("model", "macs", "ms"))
    ranks = by_setting[["macs", "ms"]].rank().to_numpy()
    for (cpu, runtime), rows in sorted(by_setting.indices.items(), key=lambda pair: pair[1][0]):
        if not np.ptp(ranks[rows], axis=0).all() or not macs[rows].all():
            continue
        first, others = rows[0], rows[1:]
        excess = (ms[others] / ms[first]) / (macs[others] / macs[first])
        records.append(
            {
                "CPU": cpu,
                "runtime": runtime,
                "rank correlation": number(np.corrcoef(ranks[rows].T)[0, 1].item(), 2),
                "worst model": models[others[excess.argmax()]],
                "time ÷ predicted": number(excess.max().item(), 2),
            }
        )
    note = "Predicted: the first model's time, scaled by MACs. At a rank correlation of 1, MACs give the order."
    return Table.of("macs", "How well MACs predict time", records, [note], keys=2)


def described(group: Group) -> Table:
    records: list[Record] = [
        {
            "CPU": title,
            "processor": (machine := analysis.result.machine).cpu,
            "caches": ", ".join(f"{level} {size}" for level, size in machine.caches.items()),
            "system": machine.os,
            "libraries": ", ".join(f"{library} {version}" for library, version in machine.libraries.items()),
            "date": analysis.result.date,
        }
        for title, analysis in zip(group.titles.values(), group.analyses.values(), strict=True)
    ]
    return Table.of("machines", "Machines", records)


def in_detail(group: Group) -> list[Table]:
    by_title = dict(zip(group.titles.values(), group.analyses.values(), strict=True))
    compared = [method_gains(group)] if len(by_title) > 1 else []
    return [*compared, macs_as_a_guide(group), tables.latency(by_title), described(group)]
