"""Tables on standard output."""

import textwrap
from collections.abc import Iterable, Iterator

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table as Grid

from compress.console import printable
from compress.report.table import Table

GAP = 2
NARROWEST = 12  # that a column of text is squeezed to
stdout = Console(markup=False, highlight=False, emoji=False)


def _slices(table: Table, room: int) -> Iterator[list[int]]:
    """Runs of columns that fit side by side, each led by the key columns. Text may wrap, but numbers never do."""
    widths = []
    for column, (heading, numeric) in enumerate(zip(table.header, table.numeric, strict=True)):
        content = max(cell_len(row[column].text) for row in table.rows)
        heading_width = max(map(cell_len, heading.split()), default=0)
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
    numeric = table.numeric
    for count, columns in enumerate(_slices(table, stdout.width)):
        grid = Grid(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for column in columns:
            heading = table.header[column].replace(" ", "\n", 1 if numeric[column] else 0)
            grid.add_column(
                heading, justify="right" if numeric[column] else "left", no_wrap=numeric[column], overflow="fold"
            )
        for row in table.rows:
            grid.add_row(*(row[column].text for column in columns))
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
                textwrap.fill(printable(part), stdout.width, break_long_words=False, break_on_hyphens=False),
                soft_wrap=True,
            )
        elif part.rows:
            _table(part.with_text(printable))
