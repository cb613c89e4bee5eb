"""YOLO's label files: one for each image, with a row of numbers for each object."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from compress.data.boxes import clean_boxes, enclosing
from compress.data.dataset import Box, Corners, Dataset, Sample, key_of
from compress.data.images import displayed_size, find_files, subfolders
from compress.data.names import canonical
from compress.errors import UserError
from compress.files import read_text

NOT_LABELS = ("classes.txt",)


@dataclass(frozen=True)
class Schema:
    """What the numbers in a row mean."""

    names: Mapping[int, str]
    origin: Path  # the file that says so
    keypoint_values: int = 0  # how many numbers follow the box in a pose set


def _label_folder(folder: Path) -> Path:
    """labels/ mirrors the last images/ in the path. Without one, labels lie beside the images."""
    for parent in (folder, *folder.parents):
        if parent.name.lower() in ("images", "jpegimages"):
            twins = (path for path in subfolders(parent.parent) if path.name.lower() == "labels")
            return next(filter(Path.is_dir, (twin / folder.relative_to(parent) for twin in twins)), folder)
    return folder


def find_labels(images: Iterable[Path]) -> tuple[dict[Path, Path], set[Path]]:
    """The label file of each image that has one, and all the label files in those folders."""
    images = list(images)
    folders = {folder: _label_folder(folder) for folder in {image.parent for image in images}}
    files = {file for folder in set(folders.values()) for file in find_files(folder, {".txt"})}
    named = {(file.parent, canonical(file.stem)): file for file in files if file.name not in NOT_LABELS}
    keys = {image: (folders[image.parent], canonical(image.stem)) for image in images}
    return {image: named[key] for image, key in keys.items() if key in named}, set(named.values())


def _corners(values: Sequence[float], schema: Schema) -> Corners | None:
    """From the numbers after a row's class. None if they are no box, polygon or rotated box, scaled from 0 to 1."""
    extras = len(values) - 4
    has_confidence = extras == schema.keypoint_values + 1 and 0 <= values[-1] <= 1  # as a model's own labels have
    is_box = extras in (0, schema.keypoint_values) or has_confidence
    is_polygon = extras > 0 and extras % 2 == 0 and not schema.keypoint_values
    coordinates = values[:4] if is_box else values
    if not (is_box or is_polygon) or not all(abs(value) < 2 for value in coordinates):
        return None
    if is_box:
        x, y, width, height = coordinates
        return x - width / 2, y - height / 2, x + width / 2, y + height / 2
    return enclosing(zip(coordinates[::2], coordinates[1::2], strict=True))


def _boxes(path: Path, image: Path, schema: Schema, split: str, notes: Counter[str]) -> tuple[Box, ...]:
    boxes, (height, width) = [], displayed_size(image)
    for number, line in enumerate(read_text(path).splitlines(), start=1):
        if not line.strip():
            continue
        try:
            label, *values = map(float, line.split())
        except ValueError:
            label, values = -1, []
        corners = _corners(values, schema)
        if corners is None:
            raise UserError(
                f"{path}, line {number}: expected a class, then a box or a polygon scaled from 0 to 1. "
                "Keypoints must agree with the YAML file's kpt_shape."
            )
        if label in schema.names:
            left, top, right, bottom = corners
            boxes.append(Box(schema.names[int(label)], (left * width, top * height, right * width, bottom * height)))
        elif split == "train":  # the names must belong to other labels
            raise UserError(
                f"{path}, line {number}: class {label:g} is not among the {len(schema.names)} of {schema.origin.name}."
            )
        else:
            kind = "the YAML file" if schema.origin.suffix.lower() in (".yaml", ".yml") else schema.origin.name
            notes[f"held-out boxes dropped, their class having no name in {kind}"] += 1
    return clean_boxes(boxes, (height, width), notes)


def labelled(root: Path, listed: Mapping[str, Sequence[Path]], schema: Schema) -> Dataset:
    """The dataset of each split's images."""
    notes: Counter[str] = Counter()
    labels, label_files = find_labels(image for images in listed.values() for image in images)
    splits, seen = {}, set[Path]()
    for split, images in listed.items():
        fresh = [image for image in dict.fromkeys(images) if image not in seen]
        notes["images listed in two splits, kept in the first"] += len(images) - len(fresh)
        seen.update(fresh)
        unlabelled = sum(image not in labels for image in fresh)
        if split != "train" and unlabelled == len(fresh):
            notes[f"{split} images ignored, none having a label file"] += unlabelled
            continue
        notes["images with no label file, kept as background"] += unlabelled
        boxes = {image: _boxes(labels[image], image, schema, split, notes) for image in fresh if image in labels}
        splits[split] = [Sample(key_of(image, root), image, boxes=boxes.get(image, ())) for image in fresh]
    notes["label files ignored, having no image"] += len(label_files - set(labels.values()))
    return Dataset(root.name, "detect", list(dict.fromkeys(schema.names.values())), splits, notes)
