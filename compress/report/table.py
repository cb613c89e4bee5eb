"""A table in no particular format, and the cells that go in it."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from compress.measure.statistics import Difference, Speedup


class Cell(NamedTuple):
    text: str
    value: float | None = None  # what a spreadsheet gets, and a page sorts by
    mark: str = ""  # that one of the table's notes explains


BLANK = Cell("–")
Record = dict[str, Cell | str]  # a row, by heading
MINUS = "\N{MINUS SIGN}"
MEGA = 1e6


def listed(words: Iterable[str]) -> str:
    """As in "a, b and c", without repeats."""
    *others, last = list(dict.fromkeys(words)) or [""]
    return f"{', '.join(others)} and {last}" if others else last


def counted(amount: float, noun: str) -> str:
    return f"{amount:g} {noun}{'s' * (amount != 1)}"


def signed(value: float) -> str:
    return f"{value:+z.1f}".replace("-", MINUS).replace("+0.0", "0.0")


def number(value: float | None, digits: int | None = None, per: float = 1) -> Cell:
    """In units of `per`. By default with three significant digits, or more where the whole part has more."""
    if value is None:
        return BLANK
    value = value / per if per != 1 else value
    if digits is None:
        digits = sum(abs(value) < limit for limit in (100, 10, 1))
    return Cell(f"{value:z,.{digits}f}".replace("-", MINUS), round(value, 6))


def ratio(speedup: Speedup | None) -> Cell:
    if speedup is None:
        return BLANK
    claim = {"faster": f"{speedup.value:.2f}×", "slower": f"{speedup.value:.2f}× slower"}.get(speedup.verdict)
    return Cell(f"{claim or speedup.verdict} ({speedup.low:.2f}–{speedup.high:.2f})", round(speedup.value, 4))


def points(difference: Difference | None) -> Cell:
    if difference is None:
        return BLANK
    bounds = f"{signed(difference.low)} to {signed(difference.high)}" if difference.has_interval else "no interval"
    return Cell(f"{signed(difference.value)} ({bounds})", round(difference.value, 4))


@dataclass
class Table:
    name: str  # the stem of its CSV file
    title: str
    header: list[str]
    rows: list[list[Cell]]
    notes: list[str] = field(default_factory=list)
    keys: int = 1  # how many columns say what a row is
    tied: Collection[str] = ()  # the headings of columns that are never parted from the one before
    spans: Collection[str] = ()  # titles that runs of headings start with, as in "title: heading"
    in_blocks: bool = False  # whether rows are grouped by the last key column

    @classmethod
    def of(
        cls,
        name: str,
        title: str,
        records: Sequence[Record],
        notes: Iterable[str] = (),
        keys: int = 1,
        tied: Collection[str] = (),
        spans: Collection[str] = (),
    ) -> "Table":
        """From one mapping of headings to cells for each row. Columns with nothing in them are left out."""
        headings = dict.fromkeys(heading for record in records for heading in record)
        header = [heading for heading in headings if any(record.get(heading, BLANK) != BLANK for record in records)]
        cells = [[record.get(heading, BLANK) for heading in header] for record in records]
        rows = [[cell if isinstance(cell, Cell) else Cell(cell) for cell in row] for row in cells]
        return cls(name, title, header, rows, [note for note in notes if note], keys, tied, spans)

    def with_text(self, change: Callable[[str], str]) -> "Table":
        rows = [[cell._replace(text=change(cell.text)) for cell in row] for row in self.rows]
        texts: dict[str, Any] = {
            part: list(map(change, getattr(self, part))) for part in ("header", "notes", "tied", "spans")
        }
        return replace(self, title=change(self.title), rows=rows, **texts)

    @property
    def split_header(self) -> list[tuple[str, str]]:
        """Each heading as the title that spans it, which may be empty, and the rest."""
        found = []
        for heading in self.header:
            span = max((span for span in self.spans if heading.startswith(f"{span}: ")), key=len, default="")
            found.append((span, heading.removeprefix(f"{span}: ")))
        return found

    @property
    def marked(self) -> list[bool]:
        return [any(row[column].mark for row in self.rows) for column in range(len(self.header))]

    @cached_property
    def numeric(self) -> list[bool]:
        return [any(row[column].value is not None for row in self.rows) for column in range(len(self.header))]
