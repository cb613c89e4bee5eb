"""Whether the work that a command asks for is the work that a folder or a checkpoint holds."""

import json
from pathlib import Path
from typing import Any

from pydantic import FiniteFloat

from compress.errors import UserError
from compress.methods import Options
from compress.tasks import TASKS

History = list[dict[str, FiniteFloat]]  # the loss and the validation score of each finished epoch
Settings = dict[str, Any]  # everything that decides what a run's weights will be

# Version 1 of a record lacks these. Its weights must then repeat their last validation score.
NOT_IN_VERSION_1 = ("pixels", "model code", "teacher code", "preprocessing", "class order")
TOO_LONG_TO_QUOTE = {"starting weights", "data", "steps", *NOT_IN_VERSION_1}
SCORE_TOLERANCE = 1.0  # in points: other kernels or another device may tip a few close calls


def is_version_1(settings: Settings) -> bool:
    return "pixels" not in settings


def in_full(settings: Settings) -> Settings:
    """A setting that a record lacks has its field's own default, which is what was done before the field existed."""
    records: list[Any] = [Options, *(type(task.recipes["default"]) for task in TASKS.values())]
    fields = {name: field for record in records for name, field in record.model_fields.items()}
    defaults = {
        name: field.get_default(call_default_factory=True) for name, field in fields.items() if not field.is_required()
    }
    defaults |= {"method": "", "stretch": "min-max", "resize": "fit", "padding": "black"}
    return json.loads(json.dumps(defaults | settings))


def other_work(path: Path, reason: str) -> UserError:
    return UserError(f"{path} was made with {reason}. Choose another --out, or remove it to start again.")


def check_same(old: Settings, new: Settings, path: Path) -> None:
    old, new, changes = in_full(old), in_full(new), []
    for key in new | old:
        before, after = old.get(key), new.get(key)
        if before == after or (key in NOT_IN_VERSION_1 and key not in old):
            continue
        quoted = " and is now ".join("none" if value in (None, "") else str(value) for value in (before, after))
        changes.append(f"other {key}" if key in TOO_LONG_TO_QUOTE else f"{key} was {quoted}")
    if changes:
        raise other_work(path, f"other settings: {'; '.join(changes)}")


def check_score_repeats(history: History, score: float, path: Path) -> None:
    """Other pixels, class order, preprocessing or code all show in what the same weights score."""
    recorded = history[-1].get("val", score) if history else score
    if abs(score - recorded) > SCORE_TOLERANCE:
        raise other_work(path, f"other images or code: its weights scored {recorded:.1f} on val, and score {score:.1f}")
