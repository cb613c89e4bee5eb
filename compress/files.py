"""Writing outputs whole or not at all, and reading the files that users bring."""

import itertools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from compress.errors import UserError, first_line, suggestion

MAX_TEXT_BYTES = 1 << 30  # COCO's train2017 annotations take 0.44 GiB


def check_free(path: Path) -> None:
    """Refuse a path that holds anything. Commands call this before the work whose result goes there."""
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise UserError(f"{path} already exists. Choose another --out, or remove it first.")


def _numbered(path: Path) -> Iterator[Path]:
    yield path
    yield from (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))


def unused(path: Path) -> Path:
    """`path`, or the first of path-2, path-3... that does not exist."""
    return next(candidate for candidate in _numbered(path) if not os.path.lexists(candidate))


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a scratch path, which is renamed to `path` once the block has written a file or folder there."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=f".{path.name}.", dir=path.parent))
    try:
        yield scratch / path.name
        if path.is_dir():
            path.rmdir()  # succeeds only if it is empty
        os.replace(scratch / path.name, path)  # noqa: PTH105
    finally:
        shutil.rmtree(scratch)


class Taken(UserError):
    """Another process is working towards the path."""


@contextmanager
def claimed(path: Path) -> Iterator[None]:
    """Keep other runs from working towards `path`. The system releases the lock if this process is killed."""
    lock = path.resolve().with_name(f".{path.resolve().name}.lock")
    new_folders = [folder for folder in lock.parents if not folder.exists()]
    try:
        held = FileLock(lock, blocking=False).acquire()
    except Timeout as error:
        raise Taken(f"Another run is writing to {path}. Wait for it, or choose another --out.") from error
    with held:
        try:
            yield
        finally:
            with suppress(OSError):
                lock.unlink()
                for folder in new_folders:
                    folder.rmdir()  # succeeds only if nothing was written there


@contextmanager
def claimed_unused(path: Path) -> Iterator[Path]:
    """As `unused`, passing over the paths that other runs are working towards."""
    for candidate in _numbered(path):
        with ExitStack() as claim:
            try:
                claim.enter_context(claimed(candidate))
            except Taken:
                continue
            if not os.path.lexists(candidate):
                yield candidate
                return


def write_bytes(path: Path, content: bytes) -> None:
    with staged(path) as scratch:
        scratch.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def read_text(path: Path) -> str:
    if not path.is_file():
        raise UserError(f"{path} is not a file. Check the path.")
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise UserError(f"{path} is larger than the limit of {MAX_TEXT_BYTES >> 30} GiB. Split it.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text (at byte {error.start}). Save it as UTF-8.") from error


def parse(path: Path, loads: Callable[[str], Any], fault: type[Exception] = ValueError) -> Any:
    """Read a structured text file. `fault` is what `loads` raises on bad syntax."""
    text = read_text(path)
    try:
        return loads(text)
    except RecursionError as error:
        raise UserError(f"{path} is nested too deeply to be a real file of its kind.") from error
    except (ValueError, fault) as error:
        raise UserError(f"{path} is malformed or cut short: {' '.join(str(error).split())}.") from error


def validate[M: BaseModel](schema: type[M], content: Any, origin: Path | str) -> M:
    """Build `schema` from parsed content, or say which entry of `origin` is wrong."""
    try:
        return schema.model_validate(content)
    except ValidationError as error:
        fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        key = ".".join(map(str, fault["loc"]))
        if fault["type"] == "extra_forbidden":
            layout = schema.model_json_schema()
            keys = [key for part in (layout, *layout.get("$defs", {}).values()) for key in part.get("properties", ())]
            name = str(fault["loc"][-1])
            hint = " It belongs in another table." if name in keys else suggestion(name, keys)
            raise UserError(f"{origin}: unknown key '{key}'.{hint}") from error
        cause = first_line(fault["ctx"]["error"]) if fault["type"] == "value_error" else fault["msg"]
        raise UserError(f"{origin}: {key + ': ' if key else ''}{cause}.") from error
