"""Progress and remarks. They go to standard error, so that standard output holds only results."""

import contextlib
import io
import logging
import os
import re
import sys
import threading
import time
import warnings
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from operator import length_hint

from rich.console import Console
from rich.markup import escape
from rich.progress import track

PATIENCE = 4.0

stderr = Console(stderr=True, markup=False, highlight=False, emoji=False)

# Controls, separators of lines, marks that reorder text, the surrogates of a name that is not UTF-8, and what XML bars.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


@dataclass(eq=False)
class _Work:
    title: str
    total: int  # 0 if it is not known
    done: int = 0

    def __str__(self) -> str:
        if self.total == 1:
            return self.title
        return f"{self.title}: {self.done:,}" + (f" of {self.total:,}" if self.total else "")


_underway: list[_Work] = []  # the outermost first
_last_said = 0.0
_beating = threading.Lock()


def printable(text: str) -> str:
    """One line, with each character that would act rather than show spelt as in Python. All shown text passes here."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def say(message: str) -> None:
    global _last_said
    stderr.print(printable_lines(message), soft_wrap=True)
    if not stderr.quiet:
        _last_said = time.monotonic()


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


def progress[T](items: Iterable[T], description: str, total: int | None = None) -> Generator[T]:
    """Iterate under a bar that leaves nothing behind, and shows only on a terminal. Elsewhere `heartbeat` tells."""
    work = _Work(printable(description), total or length_hint(items))
    _underway.append(work)
    try:
        for item in track(
            items, escape(work.title), total, console=stderr, transient=True, disable=not stderr.is_terminal
        ):
            yield item
            work.done += 1
    finally:
        _underway.remove(work)


@contextlib.contextmanager
def working(description: str) -> Iterator[None]:
    """One long step, shown as `progress` shows many."""
    with contextlib.closing(progress([description], description)) as steps:
        next(steps)
        yield


@contextlib.contextmanager
def heartbeat() -> Iterator[None]:
    """Say what is under way whenever nothing has been said for `PATIENCE` seconds, unless a bar shows it.

    Inside another, it leaves the telling to that one.
    """
    start, finished, file = time.monotonic(), threading.Event(), sys.stderr
    if is_copied := file is sys.__stderr__ and file is not None:  # a noisy library is silenced at the descriptor
        file = os.fdopen(os.dup(file.fileno()), "w", errors="backslashreplace")

    def beat() -> None:
        spoke = start
        while not finished.wait(PATIENCE / 4):
            now, works = time.monotonic(), list(_underway)
            if works and stderr.is_terminal:
                spoke = now
            elif now - max(spoke, _last_said) >= PATIENCE:
                # Not through `stderr`, which is hushed during rehearsals.
                print(f"[{now - start:.0f} s] {'; '.join(map(str, works)) or 'Working'}", file=file, flush=True)
                spoke = now

    thread = threading.Thread(target=beat, daemon=True)
    is_first = os.environ.get("RANK", "0") == "0"  # under torchrun, the first process speaks for all
    if speaks := is_first and _beating.acquire(blocking=False):
        thread.start()
    try:
        yield
    finally:
        finished.set()
        if speaks:
            thread.join()
            _beating.release()
        if is_copied:
            file.close()
