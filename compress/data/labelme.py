"""LabelMe: a JSON file of shapes for each image. Each shape becomes the box around it."""

import json
import math
from collections import Counter
from pathlib import Path

from pydantic import BaseModel, Field, FiniteFloat

from compress.data import sidecars
from compress.data.boxes import enclosing, placed
from compress.data.dataset import Box, Dataset
from compress.data.names import class_name
from compress.files import parse, validate


class _Shape(BaseModel, coerce_numbers_to_str=True):
    label: str
    points: list[tuple[FiniteFloat, FiniteFloat]] = Field(min_length=1)
    shape_type: str | None = None
    group_id: int | None = None  # shared by the parts of one object


class _File(BaseModel):
    shapes: list[_Shape]
    height: float | None = Field(None, alias="imageHeight")
    width: float | None = Field(None, alias="imageWidth")


def _outline(shape: _Shape) -> list[tuple[float, float]]:
    if shape.shape_type != "circle":
        return shape.points
    (x, y), radius = shape.points[0], math.dist(shape.points[0], shape.points[-1])
    return [(x - radius, y - radius), (x + radius, y + radius)]


def _boxes(path: Path, image: Path, notes: Counter[str]) -> tuple[Box, ...]:
    content = validate(_File, parse(path, json.loads), path)
    objects: dict[tuple[str, str], list[tuple[float, float]]] = {}
    for number, shape in enumerate(content.shapes):
        if shape.shape_type in ("point", "points", "line", "linestrip"):
            notes["points and lines dropped"] += 1
            continue
        owner = f"shape {number}" if shape.group_id is None else f"group {shape.group_id}"
        objects.setdefault((class_name(shape.label, path), owner), []).extend(_outline(shape))
    boxes = [Box(label, enclosing(points)) for (label, _), points in objects.items()]
    return placed(boxes, image, (content.height or 0, content.width or 0), path, notes)


def _has_shapes(path: Path) -> bool:
    content = parse(path, json.loads)
    return isinstance(content, dict) and "shapes" in content


def read(root: Path) -> Dataset | None:
    return sidecars.read(root, ".json", _has_shapes, _boxes)
