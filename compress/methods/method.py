"""What a method is. Each lives in a file of its own, and has one line in `METHODS`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pydantic import field_validator

from compress.card import Record

if TYPE_CHECKING:
    from compress.methods.editor import Editor

Settings = dict[str, Any]  # values for some of a method's options
Candidates = Callable[["Editor"], dict[str, list[Settings]]]  # by layer, the settings that the search may try on it


class CommonOptions(Record):
    """What every method takes. A method's own options extend it."""

    layers: tuple[str, ...] = ("auto",)
    from_scratch: bool = False

    @field_validator("layers", mode="before")
    @classmethod
    def _split(cls, layers: Any) -> Any:
        entries = [layers] if isinstance(layers, str) else layers
        if not isinstance(entries, list | tuple):
            return layers
        return [part.strip() for entry in entries for part in str(entry).split(",") if part.strip()] or ["auto"]


@dataclass(frozen=True)
class Method:
    run: Callable[["Editor", Any], None]  # gets an instance of `options`
    options: type[CommonOptions]
    candidates: Candidates = lambda editor: {}
    inherits: bool = True

    @property
    def budgeted(self) -> bool:
        return "macs" in self.options.model_fields


def on_roles(*roles: str) -> Candidates:
    """Candidates for a method that is tried with its defaults, on the units that have one of these roles."""
    return lambda editor: {unit.name: [{}] for unit in editor.units if unit.role in roles and not unit.obstacle}
