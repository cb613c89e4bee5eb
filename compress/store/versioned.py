"""JSON files that say what they are, and in which version of their format.

Each kind of file has its own version, which is one more than the number of its schema's `migrations`. To change a
format, append a function there that turns the parsed content of the last version into that of the new one.
"""

import json
from pathlib import Path
from typing import Any

from compress.card import Record
from compress.errors import UserError
from compress.files import parse, validate, write_text


def version_of(schema: type[Record]) -> int:
    return len(schema.migrations) + 1


def _lines(value: Any) -> str:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return "[\n  " + ",\n  ".join(map(_lines, value)) + "\n ]"
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def write(path: Path, kind: str, content: Record) -> None:
    """A line for each top-level key or record: short enough to read, without one for each of thousands of numbers."""
    fields = {"format": kind, "version": version_of(type(content)), **content.model_dump(mode="json")}
    write_text(path, "{\n" + ",\n".join(f' "{key}": {_lines(value)}' for key, value in fields.items()) + "\n}\n")


def _check_version(content: dict[str, Any], path: Path, newest: int) -> None:
    version = content.get("version")
    if type(version) is not int or version < 1:
        raise UserError(f"{path} states no valid format version.")
    if version > newest:
        raise UserError(
            f"{path} has format version {version}, and this release reads up to version {newest}. "
            "Upgrade pointwise-compress."
        )


def upgrade[R: Record](content: dict[str, Any], path: Path, schema: type[R]) -> R:
    """The record in parsed content of any version."""
    _check_version(content, path, version_of(schema))
    fields = {key: value for key, value in content.items() if key not in ("format", "version")}
    try:
        for migrate in schema.migrations[content["version"] - 1 :]:
            fields = migrate(fields)
    except (AttributeError, LookupError, TypeError) as error:  # migrations see content that is not yet validated
        raise UserError(f"{path} is not laid out as version {content['version']} of its format.") from error
    return validate(schema, fields, path)


def read[R: Record](path: Path, kind: str, schema: type[R]) -> R:
    content = parse(path, json.loads)
    if not isinstance(content, dict) or content.get("format") != kind:
        raise UserError(f"{path} is not a {kind} file.")
    return upgrade(content, path, schema)
