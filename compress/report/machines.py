"""Results from several CPUs, and which of them can be compared."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from compress.report.analysis import Analysis, Timed, identity
from compress.store.results import Entry, Machine, Protocol, Result

LONGEST_TITLE = 28
_BOILERPLATE = re.compile(r"\((R|TM|family [^)]*)\)|\b(Intel|AMD|CPU|Processor|\d+-Core)\b|@")


def distinct(name: str, taken: Iterable[str]) -> str:
    taken, candidate, count = set(taken), name, 1
    while candidate in taken:
        count += 1
        candidate = f"{name} ({count})"
    return candidate


def _short_name(machine: Machine) -> str:
    name = machine.label or " ".join(_BOILERPLATE.sub("", machine.cpu).split())
    return ", ".join(filter(None, (name, machine.held_to)))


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

    def _machine_name(self, machine: Machine) -> str:
        known = (name for name, analysis in self.analyses.items() if _same_machine(analysis.result.machine, machine))
        return next(known, distinct(machine.name, self.analyses))

    def takes(self, result: Result) -> bool:
        """One machine's scores stand in one table, so they must be of the same images."""
        earlier = self.analyses.get(self._machine_name(result.machine))
        alike = _conditions(result) == _conditions(self.results[0])
        return alike and (earlier is None or _same_images(earlier.result.protocol, result.protocol))

    def add(self, result: Result) -> None:
        self.results.append(result)
        machine = self._machine_name(result.machine)
        earlier = self.analyses.get(machine)
        self.analyses[machine] = _joined(earlier, result) if earlier else Analysis(result)
        for entry in self.analyses[machine].models:
            if (key := (entry.name, identity(entry))) not in self.names:
                self.names[key] = distinct(entry.name, self.names.values())

    @classmethod
    def of(cls, result: Result) -> "Group":
        group = cls()
        group.add(result)
        return group

    @property
    def titles(self) -> dict[str, str]:
        """For each machine, a name that fits over a column or a panel. They are numbered if their own do not."""
        short = [_short_name(analysis.result.machine) for analysis in self.analyses.values()]
        if len(set(short)) < len(short) or not all(0 < len(name) <= LONGEST_TITLE for name in short):
            short = [f"CPU {place + 1}" for place in range(len(short))]
        return dict(zip(self.analyses, short, strict=True))

    @property
    def key(self) -> str:
        """For several machines, what their numbered titles stand for."""
        titles = self.titles.items() if len(self.analyses) > 1 else ()
        own = {machine: _short_name(analysis.result.machine) for machine, analysis in self.analyses.items()}
        return " ".join(f"{title} is {machine}." for machine, title in titles if title != own[machine])

    @property
    def main_title(self) -> str:
        return next(title for machine, title in self.titles.items() if self.analyses[machine] is self.main)

    @property
    def source_of_scores(self) -> str:
        """A sentence, if there are several machines."""
        return f"All scores are from {self.main_title}." if len(self.analyses) > 1 and self.main.scored else ""

    def name_of(self, entry: Entry) -> str:
        return self.names[entry.name, identity(entry)]

    @property
    def main(self) -> Analysis:
        """The one that is shown in full."""
        return max(self.analyses.values(), key=lambda analysis: bool(analysis.scored))

    def timings(self, runtime: str, precision: str) -> dict[str, dict[str, tuple[Entry, Timed]]]:
        """By machine, then by model."""
        found = {
            machine: {
                self.name_of(entry): (entry, timed)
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
