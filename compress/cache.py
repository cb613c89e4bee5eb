"""What is slow to make, kept in the user's cache folder."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs

from compress.files import write_bytes


def _evict(folder: Path, most_bytes: int) -> None:
    """Those that were used longest ago."""
    total = 0
    for path in sorted(folder.glob("[!.]*"), key=lambda path: -path.stat().st_mtime):
        total += path.stat().st_size
        if total > most_bytes:
            path.unlink()


def _path(kind: str, name: str) -> Path:
    return platformdirs.user_cache_path("compress") / kind / name


def is_cached(kind: str, name: str) -> bool:
    return os.path.isfile(_path(kind, name))  # noqa: PTH113 (a Path raises if it may not look)


def cached(kind: str, name: str, write: Callable[[str], object], most_bytes: int | None = None) -> bytes:
    """What `write` puts at the path that it is given. `most_bytes` limits all the entries of this kind together.

    An entry starts with the digest of the rest, and is made again if that does not match.
    """
    path = _path(kind, name)
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if hashlib.sha256(name.encode() + entry[32:]).digest() == entry[:32]:
            with contextlib.suppress(OSError):
                path.touch()
            return entry[32:]
    with tempfile.TemporaryDirectory() as folder:
        write(f"{folder}/entry")
        content = Path(folder, "entry").read_bytes()
    with contextlib.suppress(OSError):  # a read-only home costs time, and nothing else
        write_bytes(path, hashlib.sha256(name.encode() + content).digest() + content)
        if most_bytes:
            _evict(path.parent, most_bytes)
    return content
