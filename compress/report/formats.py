"""A report as Markdown, LaTeX, HTML and CSV. In each, whatever a user has named stays plain text."""

import csv
import io
import re
import unicodedata
from itertools import groupby
from typing import Any

import jinja2
from markupsafe import Markup

from compress.console import printable
from compress.report.table import MINUS, Cell, Table

_LATEX = {
    **{character: rf"\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*`'"},  # options after \\, and ligatures
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "×": r"$\times$",
    "÷": r"$\div$",
    "α": r"$\alpha$",
    "±": r"$\pm$",
    "†": r"$\dagger$",
    "‡": r"$\ddagger$",
    "§": r"$\mathsection$",
    "…": r"\ldots{}",
    "–": "--",
    MINUS: "$-$",
}
_OTHER_LATIN = "ßæÆøØłŁœŒı°µ"
OGONEK = "\N{COMBINING OGONEK}"


def _latex_character(character: str) -> str:
    """pdfLaTeX stops at a character that its default fonts lack, so those are spelt as code points."""
    letter, *accents = list(unicodedata.normalize("NFD", character))
    is_set = letter.isascii() and len(accents) < 2 and character < "ſ" and OGONEK not in accents
    return _LATEX.get(character, character if is_set or character in _OTHER_LATIN else f"U+{ord(character):04X}")


def latex(text: str) -> str:
    pieces = re.split("(?<=-)(?=-)", printable(text))  # hyphens in a row would join into a dash
    return "{}".join("".join(map(_latex_character, piece)) for piece in pieces)


def markdown(text: str) -> str:
    escaped = re.sub(r"[\\`*_\[\]|~$#]", r"\\\g<0>", printable(text).strip())
    return escaped.replace("&", "&amp;").replace("<", "&lt;")


def _for_spreadsheet(cell: Cell) -> str | float:
    if cell.value is not None:
        return cell.value
    text = printable(cell.text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def as_csv(table: Table) -> str:
    """Marks get columns of their own, after the others, so that numbers stay numbers."""
    marked = [column for column, has_marks in enumerate(table.marked) if has_marks]
    header = [*table.header, *(f"{table.header[column]} mark" for column in marked)]
    rows = [[*row, *(Cell(row[column].mark) for column in marked)] for row in table.rows]
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerows(map(_for_spreadsheet, row) for row in (map(Cell, header), *rows))
    return text.getvalue()


def _spans(table: Table) -> list[tuple[str, int]]:
    """The upper row of a header: each title, with the number of columns under it."""
    return [(span, len(list(columns))) for span, columns in groupby(span for span, _ in table.split_header)]


def render(suffix: str, **content: Any) -> str:
    """Every value that a template prints is escaped for its format, unless it is marked `safe`."""
    escape = {"md": markdown, "tex": latex, "html": printable}[suffix]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("compress.report"),
        autoescape=suffix == "html",
        finalize=lambda value: value if isinstance(value, Markup) else escape(str(value)),
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template(f"report.{suffix}.jinja").render(spans=_spans, **content)
