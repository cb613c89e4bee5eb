"""What commands print."""

import json
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from compress.report.table import Table
    from compress.store.results import Result


def emit(as_json: bool, data: dict[str, Any], *parts: "str | Table") -> None:
    """`data` for programs, or else the lines and tables for people."""
    if as_json:
        print(json.dumps(data, default=str, allow_nan=False))
        return
    from compress.report.terminal import show

    show(parts)


def emit_change(as_json: bool, result: "Result", extra: dict[str, Any], closing: Iterable["str | Table"]) -> None:
    """A model before and after. The top-level figures are those after."""
    from compress.report import as_json as facts
    from compress.report import headline, summary, tables
    from compress.report.machines import Group

    group = Group.of(result)
    analysis = group.main
    data, outcome = facts.as_json(analysis), headline.outcome(analysis, analysis.models[-1])
    before, after = data.pop("models")
    parts = tables.conditions(analysis), summary.table(group), *outcome, *closing
    emit(as_json, after | data | extra | {"answer": " ".join(outcome), "before": before, "after": after}, *parts)
