"""A table in no particular format, and the cells that go in it."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from compress.measure.statistics import Difference, Speedup


class Cell(NamedTuple):
    text: str
    value: float | None = None  # what a spreadsheet gets, and a page sorts by


BLANK = Cell("–")


def number(value: float | None, digits: int | None = None, per: float = 1) -> Cell:
    """In units of `per`. By default with three significant digits, or more where the whole part has more."""
    if value is None:
        return BLANK
    value = value / per if per != 1 else value
    if digits is None:
        digits = sum(abs(value) < limit for limit in (100, 10, 1))
    return Cell(f"{value:,.{digits}f}", round(value, 6))


def ratio(speedup: Speedup | None) -> Cell:
    if speedup is None:
        return BLANK
    claim = {"faster": f"{speedup.value:.2f}×", "slower": f"{speedup.value:.2f}× slower"}.get(speedup.verdict)
    return Cell(f"{claim or speedup.verdict} ({speedup.low:.2f}–{speedup.high:.2f})", round(speedup.value, 4))


def points(difference: Difference | None) -> Cell:
    if difference is None:
        return BLANK
    bounds = f"{difference.low:+.1f} to {difference.high:+.1f}" if difference.has_interval else "no interval"
    return Cell(f"{difference.value:+.1f} ({bounds})", round(difference.value, 4))


@dataclass
class Table:
    name: str  # the stem of its CSV file
    title: str
    header: list[str]
    rows: list[list[Cell]]
    notes: list[str] = field(default_factory=list)
    keys: int = 1  # how many columns say what a row is
    tied: Collection[str] = ()  # the headings of columns that are never parted from the one before

    @classmethod
    def of(
        cls,
        name: str,
        title: str,
        records: Sequence[dict[str, Cell | str]],
        notes: Iterable[str] = (),
        keys: int = 1,
        tied: Collection[str] = (),
    ) -> "Table":
        """From one mapping of headings to cells for each row. Columns with nothing in them are left out."""
        headings = dict.fromkeys(heading for record in records for heading in record)
        header = [heading for heading in headings if any(record.get(heading, BLANK) != BLANK for record in records)]
        cells = [[record.get(heading, BLANK) for heading in header] for record in records]
        rows = [[cell if isinstance(cell, Cell) else Cell(cell) for cell in row] for row in cells]
        return cls(name, title, header, rows, [note for note in notes if note], keys, tied)

    def with_text(self, change: Callable[[str], str]) -> "Table":
        rows = [[cell._replace(text=change(cell.text)) for cell in row] for row in self.rows]
        header, notes = list(map(change, self.header)), list(map(change, self.notes))
        return replace(
            self, title=change(self.title), header=header, rows=rows, notes=notes, tied=list(map(change, self.tied))
        )

    @property
    def numeric(self) -> list[bool]:
        return [any(row[column].value is not None for row in self.rows) for column in range(len(self.header))]
