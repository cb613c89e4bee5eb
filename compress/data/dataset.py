"""Labelled images, whatever layout they came in."""

import hashlib
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from compress.card import Size, TaskName
from compress.data.names import canonical, in_order
from compress.errors import UserError

SPLITS = ("train", "val", "test")
Corners = tuple[float, float, float, float]  # left, top, right, bottom, in pixels of the image as displayed


@dataclass(frozen=True, slots=True)
class Box:
    label: str
    corners: Corners
    ignore: bool = False  # VOC's "difficult" or COCO's "iscrowd": finding it earns nothing, missing it costs nothing
    # An ignored region of many objects. Checkpoints hold a digest of each box's repr, which therefore must not change.
    crowd: bool = field(default=False, repr=False)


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
        labels = f"{len(self.classes)} classes" if self.classes else "no labels"
        return f"{self.name}: {labels}; {sizes}{notes}"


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


def from_samples(name: str, task: TaskName, splits: dict[str, list[Sample]], notes: Counter[str]) -> Dataset:
    """A dataset whose classes are those that its samples use."""
    samples = [sample for part in splits.values() for sample in part]
    labelled: Sequence[Sample | Box]
    labelled = samples if task == "classify" else [box for sample in samples for box in sample.boxes]
    return Dataset(name, task, in_order(item.label for item in labelled), splits, notes)


def key_of(image: Path, root: Path) -> str:
    """The image may lie outside the dataset's folder."""
    return Path(os.path.relpath(image, root)).as_posix()
