"""Progress and remarks. They go to standard error, so that standard output holds only results."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.markup import escape
from rich.progress import track

T = TypeVar("T")

stderr = Console(stderr=True, markup=False, highlight=False, emoji=False)


def say(message: str) -> None:
    stderr.print(message, soft_wrap=True)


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
    yield from track(items, escape(description), total, console=stderr, transient=True, disable=not stderr.is_terminal)
