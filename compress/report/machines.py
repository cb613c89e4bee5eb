"""Results from several CPUs: which of them can be compared, and the tables that do it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import pandas as pd

from compress.report.analysis import Analysis, Timed, gain, identity
from compress.report.table import Cell, Table, number, ratio
from compress.report.tables import score_cell
from compress.store.results import Entry, Machine, Protocol, Result


def distinct(name: str, taken: Iterable[str]) -> str:
    taken, candidate, count = set(taken), name, 1
    while candidate in taken:
        count += 1
        candidate = f"{name} ({count})"
    return candidate


def _same_machine(first: Machine, second: Machine) -> bool:
    """Two that are described alike are told apart only by --label."""
    ignored = {"libraries", "os"}
    return first.model_dump(exclude=ignored) == second.model_dump(exclude=ignored)


def _same_images(first: Protocol | None, second: Protocol | None) -> bool:
    if first is None or second is None:
        return True
    if first.fingerprint and second.fingerprint:
        return first.fingerprint == second.fingerprint
    return all(getattr(first, name) == getattr(second, name) for name in ("data", "split", "images", "metric"))


def _joined(analysis: Analysis, later: Result) -> Analysis:
    """Another measurement from the same machine. Its models are renamed where needed, and keep their own baseline."""
    first, names = analysis.result, dict[str, str]()
    taken = [entry.name for entry in (*first.models, *first.uncompressed)]
    for entry in (*later.models, *later.uncompressed):
        names[entry.name] = distinct(entry.name, [*taken, *names.values()])

    def renamed(entries: list[Entry]) -> list[Entry]:
        return [entry.model_copy(update={"name": names[entry.name]}) for entry in entries]

    both = {
        "protocol": first.protocol or later.protocol,
        "models": first.models + renamed(later.models),
        "uncompressed": first.uncompressed + renamed(later.uncompressed),
        "timings": first.timings + [each.model_copy(update={"model": names[each.model]}) for each in later.timings],
    }
    baselines = {names[entry.name]: names[later.models[0].name] for entry in later.models}
    return Analysis(first.model_copy(update=both), {**analysis.baselines, **baselines})


@dataclass
class Group:
    """Results with the same baseline, input size, threads and batch."""

    results: list[Result] = field(default_factory=list)
    analyses: dict[str, Analysis] = field(default_factory=dict)  # by machine
    names: dict[object, str] = field(default_factory=dict)  # two models that differ never share a name here

    def _name_of(self, machine: Machine) -> str:
        known = (name for name, analysis in self.analyses.items() if _same_machine(analysis.result.machine, machine))
        return next(known, distinct(machine.name, self.analyses))

    def takes(self, result: Result) -> bool:
        """One machine's scores stand in one table, so they must be of the same images."""
        earlier = self.analyses.get(self._name_of(result.machine))
        alike = _conditions(result) == _conditions(self.results[0])
        return alike and (earlier is None or _same_images(earlier.result.protocol, result.protocol))

    def add(self, result: Result) -> None:
        self.results.append(result)
        machine = self._name_of(result.machine)
        earlier = self.analyses.get(machine)
        self.analyses[machine] = _joined(earlier, result) if earlier else Analysis(result)
        for entry in self.analyses[machine].models:
            if (key := (entry.name, identity(entry))) not in self.names:
                self.names[key] = distinct(entry.name, self.names.values())

    @property
    def main(self) -> Analysis:
        """The one that is shown in full."""
        return max(self.analyses.values(), key=lambda analysis: bool(analysis.scored))

    def timings(self, runtime: str, precision: str) -> dict[str, dict[str, tuple[Entry, Timed]]]:
        """By machine, then by model."""
        found = {
            machine: {
                self.names[entry.name, identity(entry)]: (entry, timed)
                for entry in analysis.models
                if (timed := analysis.timed.get((entry.name, runtime, precision)))
            }
            for machine, analysis in self.analyses.items()
        }
        return {machine: models for machine, models in found.items() if models}

    @property
    def settings(self) -> list[tuple[str, str]]:
        """The runtimes and precisions that any machine timed."""
        return list(dict.fromkeys(key[1:] for analysis in self.analyses.values() for key in analysis.timed))


def _conditions(result: Result) -> object:
    return identity(result.models[0]), {(timing.threads, timing.batch) for timing in result.timings}


def comparable(results: Iterable[Result]) -> list[Group]:
    groups: list[Group] = []
    for result in results:
        group = next((group for group in groups if group.takes(result)), None)
        if group is None:
            groups.append(group := Group())
        group.add(result)
    return groups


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
            gains = {name: group.analyses[machine].method_gain(timed) for name, (_, timed) in models.items()}
            times.append({"CPU": machine})
            for name, (_, timed) in models.items():
                times[-1] |= {
                    f"{name} (ms)": number(timed.ms),
                    f"{name} score": score_cell(group.analyses[machine], timed),
                }
            speedups.append({"CPU": machine} | {f"{name} gain": ratio(value) for name, value in gains.items()})
        name, title = f"{runtime}-{precision}", f"on {runtime}, {precision}"
        notes = _ranking_notes(group, runtime, precision) if len(times) > 1 else []
        yield Table.of(
            f"cpus-{name}",
            f"Latency by CPU {title}",
            times,
            notes,
            tied=[f"{name} score" for name in group.names.values()],
        )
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
            "processor": (machine := analysis.result.machine).cpu,
            "caches": ", ".join(f"{level} {size}" for level, size in machine.caches.items()),
            "system": machine.os,
            "libraries": ", ".join(f"{library} {version}" for library, version in machine.libraries.items()),
            "date": analysis.result.date,
        }
        for name, analysis in group.analyses.items()
    ]
    return Table.of("machines", "Machines", records)
