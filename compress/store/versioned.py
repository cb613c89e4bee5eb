"""JSON files that say what they are, and in which version of their format."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from compress.errors import UserError
from compress.files import M, parse, validate, write_text

VERSION = 1


def write(path: Path, kind: str, content: BaseModel) -> None:
    """One line for each top-level key: short enough to read, without a line for each of thousands of numbers."""
    fields = {"format": kind, "version": VERSION, **content.model_dump(mode="json")}
    lines = [f" {json.dumps(key)}: {json.dumps(value, ensure_ascii=False)}" for key, value in fields.items()]
    write_text(path, "{\n" + ",\n".join(lines) + "\n}\n")


def kind_of(content: Any) -> str | None:
    return content.get("format") if isinstance(content, dict) else None


def read(path: Path, kind: str, schema: type[M]) -> M:
    content = parse(path, json.loads)
    if kind_of(content) != kind:
        raise UserError(f"{path} is not a {kind} file.")
    if content.get("version") != VERSION:
        raise UserError(
            f"{path} has format version {content.get('version')}, and this release reads version {VERSION}. "
            "Upgrade pointwise-compress."
        )
    return validate(schema, {key: value for key, value in content.items() if key not in ("format", "version")}, path)
