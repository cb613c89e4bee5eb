"""JSON files that say what they are, and in which version of their format."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from compress.errors import UserError
from compress.files import M, parse, validate, write_text

VERSION = 1


def _lines(value: Any) -> str:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return "[\n  " + ",\n  ".join(map(_lines, value)) + "\n ]"
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def write(path: Path, kind: str, content: BaseModel) -> None:
    """A line for each top-level key or record: short enough to read, without one for each of thousands of numbers."""
    fields = {"format": kind, "version": VERSION, **content.model_dump(mode="json")}
    write_text(path, "{\n" + ",\n".join(f' "{key}": {_lines(value)}' for key, value in fields.items()) + "\n}\n")


def check_version(content: dict[str, Any], path: Path) -> None:
    if content.get("version") != VERSION:
        raise UserError(
            f"{path} has format version {content.get('version')}, and this release reads version {VERSION}. "
            "Upgrade pointwise-compress."
        )


def read(path: Path, kind: str, schema: type[M]) -> M:
    content = parse(path, json.loads)
    if not isinstance(content, dict) or content.get("format") != kind:
        raise UserError(f"{path} is not a {kind} file.")
    check_version(content, path)
    return validate(schema, {key: value for key, value in content.items() if key not in ("format", "version")}, path)
