"""Results from several CPUs: which of them can be compared, and the tables that do it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import pandas as pd

from compress.report.reading import Reading, Timed, gain, identity
from compress.report.table import Cell, Table, number, ratio
from compress.store.results import Entry, Result


def distinct(name: str, taken: Iterable[str]) -> str:
    taken, candidate, count = set(taken), name, 1
    while candidate in taken:
        count += 1
        candidate = f"{name} ({count})"
    return candidate


@dataclass
class Group:
    """Results with the same baseline, input size, threads and batch."""

    readings: dict[str, Reading] = field(default_factory=dict)  # by machine
    names: dict[object, str] = field(default_factory=dict)  # two models that differ never share a name here

    def add(self, result: Result) -> None:
        self.readings[distinct(result.machine.name, self.readings)] = Reading(result)
        for entry in result.models:
            if (key := (entry.name, identity(entry))) not in self.names:
                self.names[key] = distinct(entry.name, self.names.values())

    @property
    def main(self) -> Reading:
        """The one that is shown in full."""
        return max(self.readings.values(), key=lambda reading: bool(reading.scored))

    def timings(self, runtime: str, precision: str) -> dict[str, dict[str, tuple[Entry, Timed]]]:
        """By machine, then by model."""
        found = {
            machine: {
                self.names[entry.name, identity(entry)]: (entry, timed)
                for entry in reading.models
                if (timed := reading.timed.get((entry.name, runtime, precision)))
            }
            for machine, reading in self.readings.items()
        }
        return {machine: models for machine, models in found.items() if models}

    @property
    def settings(self) -> list[tuple[str, str]]:
        """The runtimes and precisions that any machine timed."""
        return list(dict.fromkeys(key[1:] for reading in self.readings.values() for key in reading.timed))


def comparable(results: Iterable[Result]) -> list[Group]:
    groups: dict[object, Group] = {}
    for result in results:
        key = identity(result.models[0]), frozenset((timing.threads, timing.batch) for timing in result.timings)
        groups.setdefault(key, Group()).add(result)
    return list(groups.values())


def _ranking_notes(group: Group, runtime: str, precision: str) -> list[str]:
    """A pair counts as changing places only if each order is beyond doubt on some machine."""
    wins: dict[tuple[str, str], str] = {}
    for machine, models in group.timings(runtime, precision).items():
        ranked = sorted(models, key=lambda name: models[name][1].ms)
        for place, fast in enumerate(ranked):
            for slow in ranked[place + 1 :]:
                if (
                    (fast, slow) not in wins
                    and (lead := gain(models[slow][1], models[fast][1]))
                    and lead.verdict == "faster"
                ):
                    wins[fast, slow] = machine
    flips = [(a, b) for a, b in wins if a < b and (b, a) in wins]
    notes = [f"The ranking changes: {a} beats {b} on {wins[a, b]}, and loses to it on {wins[b, a]}." for a, b in flips]
    return notes or ["No two models clearly change places between these CPUs."]


def across(group: Group) -> Iterator[Table]:
    for runtime, precision in group.settings:
        times, speedups = list[dict[str, Cell | str]](), list[dict[str, Cell | str]]()
        for machine, models in group.timings(runtime, precision).items():
            gains = {name: group.readings[machine].method_gain(timed) for name, (_, timed) in models.items()}
            times.append({"CPU": machine} | {f"{name} (ms)": number(timed.ms) for name, (_, timed) in models.items()})
            speedups.append({"CPU": machine} | {f"{name} gain": ratio(value) for name, value in gains.items()})
        name, title = f"{runtime}-{precision}", f"on {runtime}, {precision}"
        notes = _ranking_notes(group, runtime, precision) if len(times) > 1 else []
        yield Table.of(f"cpus-{name}", f"Latency by CPU {title}", times, notes)
        yield Table.of(f"cpu-gains-{name}", f"Speed-up over each CPU's own baseline {title}", speedups)


def macs_as_a_guide(group: Group) -> Table:
    records: list[dict[str, Cell | str]] = []
    for runtime, precision in group.settings:
        for machine, models in group.timings(runtime, precision).items():
            frame = pd.DataFrame(
                [(entry.macs, timed.ms) for entry, timed in models.values()], list(models), ["macs", "ms"]
            )
            if frame.macs.nunique() < 2 or frame.ms.nunique() < 2 or not frame.macs.all():
                continue
            excess = frame.ms / frame.ms.iloc[0] / (frame.macs / frame.macs.iloc[0])
            records.append(
                {
                    "CPU": machine,
                    "runtime": f"{runtime}, {precision}",
                    "rank correlation": number(frame.macs.rank().corr(frame.ms.rank()), 2),
                    "worst model": str(excess.iloc[1:].idxmax()),
                    "time ÷ predicted": number(excess.iloc[1:].max(), 2),
                }
            )
    note = "Predicted: the first model's time, scaled by MACs. At a rank correlation of 1, MACs give the order."
    return Table.of("macs", "How well MACs predict time", records, [note], keys=2)


def described(group: Group) -> Table:
    records: list[dict[str, Cell | str]] = [
        {
            "CPU": name,
            "processor": (machine := reading.result.machine).cpu,
            "caches": ", ".join(f"{level} {size}" for level, size in machine.caches.items()),
            "system": machine.os,
            "libraries": ", ".join(f"{library} {version}" for library, version in machine.libraries.items()),
            "date": reading.result.date,
        }
        for name, reading in group.readings.items()
    ]
    return Table.of("machines", "Machines", records)
