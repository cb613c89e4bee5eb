"""Labelled images, whatever layout they came in."""

import hashlib
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from compress.card import Size, TaskName
from compress.errors import UserError

SPLITS = ("train", "val", "test")
SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
Corners = tuple[float, float, float, float]  # left, top, right, bottom, in pixels of the image as displayed


@dataclass(frozen=True, slots=True)
class Box:
    label: str
    corners: Corners
    ignore: bool = (
        False  # VOC's "difficult" or COCO's "iscrowd": finding it earns nothing, and missing it costs nothing
    )


@dataclass(frozen=True, slots=True)
class Sample:
    key: str  # the path relative to the dataset, which decides the split if the dataset does not
    image: Path | np.ndarray
    label: str = ""
    boxes: tuple[Box, ...] = ()


@dataclass
class Dataset:
    name: str
    task: TaskName
    classes: list[str]
    splits: dict[str, list[Sample]]
    notes: Counter[str] = field(default_factory=Counter)  # what was dropped or repaired, and how often
    size: Size | None = None  # the input size to default to, if all images share one
    mirror: bool = True  # whether a horizontal flip keeps the label true

    @property
    def held_out(self) -> str:
        """The split that results are scored on."""
        return "test" if self.splits.get("test") else "val"

    def split(self, name: str) -> list[Sample]:
        if not self.splits.get(name):
            present = ", ".join(split for split in SPLITS if self.splits.get(split))
            raise UserError(f"{self.name} has no images in a '{name}' split. It has: {present}.")
        return self.splits[name]

    def summary(self) -> str:
        sizes = ", ".join(f"{len(self.splits[split]):,} {split}" for split in SPLITS if self.splits.get(split))
        notes = "".join(f"\n  {note}: {count:,}" for note, count in self.notes.items() if count)
        return f"{self.name}: {len(self.classes)} classes; {sizes}{notes}"


def canonical(name: str) -> str:
    """macOS stores the accents of file names decomposed, and other systems composed."""
    return unicodedata.normalize("NFC", name)


def _percentile(sample: Sample) -> int:
    return int.from_bytes(hashlib.sha256(canonical(sample.key).encode(errors="surrogateescape")).digest()[:8]) % 100


def complete_splits(splits: dict[str, list[Sample]]) -> dict[str, list[Sample]]:
    """Take the missing splits out of train: 10% for val, and 20% for test if the data holds nothing out."""
    given = {name: samples for name, samples in splits.items() if samples}
    shares = {"val": range(0 if "val" in given else 10), "test": range(0) if len(given) > 1 else range(10, 30)}
    complete = {name: [] if name == "train" else list(given.get(name, ())) for name in SPLITS}
    for sample in given.get("train", ()):
        percentile = _percentile(sample)
        complete[next((name for name, share in shares.items() if percentile in share), "train")].append(sample)
    return complete


def clean_boxes(boxes: Iterable[Box], size: Size, notes: Counter[str]) -> tuple[Box, ...]:
    """Clip boxes to their image and drop the empty ones, counting both."""
    kept = []
    for box in boxes:
        limits = (size[1], size[0]) * 2
        left, top, right, bottom = (min(max(edge, 0), limit) for edge, limit in zip(box.corners, limits, strict=True))
        if not (right > left and bottom > top):
            notes["boxes dropped, having no area inside the image"] += 1
            continue
        clipped = (left, top, right, bottom)
        notes["boxes clipped to the image"] += max(abs(a - b) for a, b in zip(clipped, box.corners, strict=True)) > 0.01
        kept.append(Box(box.label, clipped, box.ignore))
    return tuple(kept)
