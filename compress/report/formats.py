"""A report as Markdown, LaTeX, HTML and CSV. In each, whatever a user has named stays plain text."""

import csv
import io
import re
from typing import Any

import jinja2

from compress.console import printable
from compress.report.table import Cell, Table

_LATEX = {
    **{character: rf"\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*-`'"},  # options after \\, and ligatures
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "×": r"$\times$",
    "÷": r"$\div$",
    "α": r"$\alpha$",
    "–": "--",
}


def latex(text: str) -> str:
    """pdfLaTeX stops at a character beyond Latin, so those are spelt as code points."""
    return "".join(_LATEX.get(each, each if each < "ſ" else f"U+{ord(each):04X}") for each in printable(text))


def markdown(text: str) -> str:
    escaped = re.sub(r"[\\`*_\[\]|~$#]", r"\\\g<0>", printable(text).strip())
    return escaped.replace("&", "&amp;").replace("<", "&lt;")


def _for_spreadsheet(cell: Cell) -> str | float:
    if cell.value is not None:
        return cell.value
    text = printable(cell.text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def as_csv(table: Table) -> str:
    text = io.StringIO()
    rows = [list(map(Cell, table.header)), *table.rows]
    csv.writer(text, lineterminator="\n").writerows(map(_for_spreadsheet, row) for row in rows)
    return text.getvalue()


def render(suffix: str, **content: Any) -> str:
    """Every value that a template prints is escaped for its format."""
    escape = {"md": markdown, "tex": latex, "html": printable}[suffix]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("compress.report"),
        autoescape=suffix == "html",
        finalize=lambda value: escape(str(value)),
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template(f"report.{suffix}.jinja").render(**content)
