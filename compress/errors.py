"""Mistakes that the user can put right."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(ValueError):
    """Its message names the cause and the remedy. The command line prints it without a traceback."""


def suggestion(name: str, known: Iterable[str]) -> str:
    close = get_close_matches(name.lower(), list(known), n=1)
    return f" Did you mean '{close[0]}'?" if close else ""


def check_choice(kind: str, name: str, known: Iterable[str]) -> str:
    """Return `name` if it is one of `known`."""
    known = list(known)
    if name not in known:
        raise UserError(f"Unknown {kind} '{name}'.{suggestion(name, known)} Choose from: {', '.join(known)}.")
    return name


def first_line(error: BaseException) -> str:
    """What a library's exception says, short enough to quote."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
