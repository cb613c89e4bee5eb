"""What the product writes into an ONNX file's metadata: part of the card, and the containers of the outputs."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from compress.card import Card
from compress.errors import UserError
from compress.files import validate
from compress.outputs import leaves

CARD, LAYOUT = "compress", "compress.outputs"
CARD_FIELDS = {"task", "preprocess", "class_names", "one_label_per_box"}
TENSOR = "tensor"


def _describe(outputs: Any) -> Any:
    """Only Python's own containers can be made again without the user's code."""
    if dataclasses.is_dataclass(outputs):
        outputs = {field.name: getattr(outputs, field.name) for field in dataclasses.fields(outputs)}
    if isinstance(outputs, Mapping):
        return {"dict": [[key if isinstance(key, int) else str(key), _describe(each)] for key, each in outputs.items()]}
    if isinstance(outputs, tuple | list):
        return {"tuple" if isinstance(outputs, tuple) else "list": [_describe(each) for each in outputs]}
    return TENSOR if leaves(outputs) else {"value": outputs if isinstance(outputs, int | float | str) else None}


def _containers(description: Any) -> Any:
    match description:
        case {"dict": items}:
            return {key: _containers(each) for key, each in items}
        case {"tuple": items}:
            return tuple(map(_containers, items))
        case {"list": items}:
            return list(map(_containers, items))
        case {"value": value}:
            return value
    if description != TENSOR:
        raise ValueError(description)
    return np.empty(0)


def metadata_for(card: Card, outputs: Any) -> dict[str, str]:
    """`outputs` are the model's, for any input."""
    return {CARD: card.model_dump_json(include=CARD_FIELDS), LAYOUT: json.dumps(_describe(outputs))}


def read_card(metadata: dict[str, str], path: Path) -> Card:
    try:
        fields = {key: value for key, value in json.loads(metadata.get(CARD, "{}")).items() if key in CARD_FIELDS}
        if fields.get("preprocess") and "resize" not in fields["preprocess"]:  # as only version 1 of a card had it
            for migrate in Card.migrations:
                fields = migrate(fields)
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(f"{path}: its '{CARD}' metadata is malformed.") from error
    return validate(Card, fields, f"{path}, in its '{CARD}' metadata")


def read_layout(metadata: dict[str, str], outputs: int, path: Path) -> Any:
    """Containers with a placeholder for each output. Unless the file says otherwise, several come as a tuple."""
    default = TENSOR if outputs == 1 else {"tuple": [TENSOR] * outputs}
    try:
        layout = _containers(json.loads(metadata[LAYOUT]) if LAYOUT in metadata else default)
    except (ValueError, TypeError, RecursionError) as error:
        raise UserError(f"{path}: its '{LAYOUT}' metadata is malformed.") from error
    return layout if len(leaves(layout)) == outputs else _containers(default)  # another tool has cut the graph
