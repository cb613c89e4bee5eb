"""Mistakes that the user can put right."""

import errno
import re
from collections.abc import Iterable
from difflib import get_close_matches

# PyTorch's allocators and the runtimes' C++ raise general errors, which only their words tell apart.
_FAILED_ALLOCATION = re.compile(
    r"DefaultCPUAllocator|out of memory|bad.alloc|failed to allocate|_ALLOC_FAILED", re.IGNORECASE
)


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


def ran_out_of_memory(error: BaseException | None) -> bool:
    """Whether that is behind `error`, however it has been wrapped since."""
    while error is not None:
        if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
            return True
        if not isinstance(error, UserError | OSError) and _FAILED_ALLOCATION.search(str(error)):
            return True
        error = error.__cause__ or error.__context__
    return False


def first_line(error: BaseException) -> str:
    """What a library's exception says, short enough to quote."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
