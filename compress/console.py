"""Progress and remarks. They go to standard error, so that standard output holds only results."""

import contextlib
import io
import logging
import re
import warnings
from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.markup import escape
from rich.progress import track

T = TypeVar("T")

stderr = Console(stderr=True, markup=False, highlight=False, emoji=False)

# Controls, separators of lines, marks that reorder text, the surrogates of a name that is not UTF-8, and what XML bars.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """One line, with each character that would act rather than show spelt as in Python. All shown text passes here."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def say(message: str) -> None:
    stderr.print(printable_lines(message), soft_wrap=True)


@contextlib.contextmanager
def hushed() -> Iterator[None]:
    """For rehearsals, whose remarks would be repeats."""
    before, stderr.quiet = stderr.quiet, True
    try:
        yield
    finally:
        stderr.quiet = before


@contextlib.contextmanager
def library_logs_silenced() -> Iterator[None]:
    """Quantisers print banners and progress bars, partly on standard output."""
    logging.disable(logging.WARNING)
    try:
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)


def progress(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Iterate under a bar that leaves nothing behind, and shows only on a terminal."""
    label = escape(printable(description))
    yield from track(items, label, total, console=stderr, transient=True, disable=not stderr.is_terminal)
