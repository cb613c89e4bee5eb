"""YOLO with no YAML file, as Darknet, CVAT, LabelImg and Label Studio write it: a text file names the classes."""

from pathlib import Path

from compress.data.dataset import SPLITS, Dataset
from compress.data.images import find_files
from compress.data.names import SPLIT_ALIASES, class_name, split_named_in
from compress.data.yolo import listed_images, locate
from compress.data.yolo_labels import Schema, find_labels, labelled
from compress.errors import UserError
from compress.files import read_text


def _names_in(file: Path) -> list[str]:
    lines = read_text(file).rstrip().splitlines()
    return [class_name(line, f"{file}, line {number}") for number, line in enumerate(lines, start=1)]


def _settings(file: Path) -> dict[str, str]:
    """The `key = value` lines of a file such as obj.data."""
    pairs = (line.partition("=") for line in read_text(file).splitlines())
    return {key.strip().lower(): value.strip() for key, _, value in pairs if value.strip()}


def _lists(root: Path) -> dict[str, Path]:
    """The file that lists each split's images: as the .data file says, or else by its own name."""
    files = [file for file in find_files(root, {".data", ".txt"}) if file.parent == root]
    settings = [file for file in files if file.suffix.lower() == ".data"]
    if len(settings) > 1:
        raise UserError(f"{root} holds {' and '.join(file.name for file in settings)}. Keep one of them.")
    if not settings:
        return {SPLIT_ALIASES[file.stem.lower()]: file for file in files if file.stem.lower() in SPLIT_ALIASES}
    entries = {SPLIT_ALIASES[key]: entry for key, entry in _settings(settings[0]).items() if key in SPLIT_ALIASES}
    return {split: locate(entry, split, settings[0]) for split, entry in entries.items()}


def read(root: Path) -> Dataset | None:
    texts = find_files(root, {".names", ".labels", ".txt"}) if root.is_dir() else []
    name_files = [file for file in texts if file.suffix.lower() != ".txt" or file.name.lower() == "classes.txt"]
    images = find_files(root) if name_files else []
    if not find_labels(images)[0]:
        return None
    names = _names_in(name_files[0])
    if other := next((file for file in name_files if _names_in(file) != names), None):
        raise UserError(f"{name_files[0]} and {other} name different classes. Keep the one that the labels follow.")
    if lists := _lists(root):
        places = [(split, lists[split]) for split in SPLITS if split in lists]
        listed = {split: find_files(place) if place.is_dir() else listed_images(place, root) for split, place in places}
    else:
        listed = {split: [] for split in SPLITS}
        for image in images:
            listed[split_named_in(image.parent.relative_to(root)) or "train"].append(image)
    return labelled(root, listed, Schema(dict(enumerate(names)), name_files[0]))
