"""Tables on standard output."""

import textwrap
from collections.abc import Iterable, Iterator
from itertools import pairwise

from rich import box
from rich.cells import cell_len
from rich.console import Console, JustifyMethod
from rich.table import Table as Grid

from compress.console import printable
from compress.report.table import MINUS, Table

GAP = 2
SPACE = "\N{NO-BREAK SPACE}"  # in place of a mark. Rich strips plain ones, and the digits would not line up
NARROWEST = 12  # that a column of text is squeezed to
stdout = Console(markup=False, highlight=False, emoji=False)


def _plain(text: str) -> str:
    """An encoding that lacks the minus sign would show a loss as a question mark."""
    return printable(text).replace(MINUS, "-")


def _headings(table: Table) -> list[str]:
    """Over numbers they are stacked, to be narrow. A title that spans several columns stands over the first."""
    spans = [span for span, _ in table.split_header]
    titles = [textwrap.wrap(span, NARROWEST + 2) if span != left else [] for left, span in pairwise(["", *spans])]
    names = [
        textwrap.wrap(name, NARROWEST // 2, break_long_words=False, break_on_hyphens=False) if numeric else [name]
        for (_, name), numeric in zip(table.split_header, table.numeric, strict=True)
    ]
    height = max(map(len, names))
    return ["\n".join([*title, *[""] * (height - len(name)), *name]) for title, name in zip(titles, names, strict=True)]


def _slices(table: Table, room: int) -> Iterator[list[int]]:
    """Runs of columns that fit side by side, each led by the key columns. Text may wrap, but numbers never do."""
    widths = []
    for column, (heading, numeric) in enumerate(zip(_headings(table), table.numeric, strict=True)):
        content = max(cell_len(row[column].text) for row in table.rows) + table.marked[column]
        heading_width = max(map(cell_len, heading.split("\n" if numeric else None)), default=0)
        widths.append(GAP + max(heading_width, content if numeric else min(content, 2 * NARROWEST)))
    keys, units = list(range(table.keys)), list[list[int]]()
    for column in range(table.keys, len(widths)):
        if units and table.header[column] in table.tied:
            units[-1].append(column)
        else:
            units.append([column])
    chosen = list(keys)
    for unit in units:
        if chosen != keys and sum(widths[each] for each in (*chosen, *unit)) - GAP > room:
            yield chosen
            chosen = list(keys)
        chosen += unit
    yield chosen


def _table(table: Table) -> None:
    stdout.print(table.title, style="bold")
    headings, numeric, marked = _headings(table), table.numeric, table.marked
    for count, columns in enumerate(_slices(table, stdout.width)):
        grid = Grid(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for column in columns:
            justify: JustifyMethod = "right" if numeric[column] else "left"
            grid.add_column(headings[column], justify=justify, no_wrap=numeric[column], overflow="fold")
        for row in table.rows:
            grid.add_row(*(row[column].text + row[column].mark.ljust(marked[column], SPACE) for column in columns))
        stdout.print(*[""] * bool(count), grid)
    for note in table.notes:
        stdout.print(note, style="dim")


def show(parts: Iterable[str | Table]) -> None:
    """Text breaks only at spaces, so that a path in it can be copied."""
    for count, part in enumerate(parts):
        if count:
            stdout.print()
        if isinstance(part, str):
            stdout.print(
                textwrap.fill(_plain(part), stdout.width, break_long_words=False, break_on_hyphens=False),
                soft_wrap=True,
            )
        elif part.rows:
            _table(part.with_text(_plain))
