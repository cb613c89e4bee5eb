"""YOLO: a YAML file that names the classes and the splits, and a text file of boxes for each image."""

import os
from collections import Counter
from pathlib import Path

import yaml
from pydantic import BaseModel

from compress.card import Size
from compress.data.dataset import SPLIT_ALIASES, Box, Dataset, Sample, canonical, clean_boxes
from compress.data.folders import split_folders
from compress.data.images import displayed_size, find_files, is_junk
from compress.errors import UserError
from compress.files import parse, read_text, validate

SUFFIXES = (".yaml", ".yml")


class _Config(BaseModel):
    names: dict[int, str] | list[str]
    path: str = ""
    train: str | list[str] = ""
    val: str | list[str] = ""
    test: str | list[str] = ""


def _images(entry: str, split: str, base: str, root: Path) -> list[Path]:
    """Exports name paths as they were on the exporting machine, so ever shorter tails of them are tried."""
    parts = Path(base, entry.replace("\\", "/")).parts
    tails = [root.joinpath(*parts[start:]) for start in range(len(parts))]
    inside = [tail for tail in tails if tail.resolve().is_relative_to(root.resolve())]
    renamed = [folder for name, folder in split_folders(root) if name == split]
    own = [tail for tail in inside if tail != root / "images" or len(parts) == 1]  # not the parent of all splits
    place = next((path for path in (*own, *renamed, *tails[:1]) if path.exists()), None)
    if place is None:
        raise UserError(f"The {split} images '{entry}' are not in {root}. Correct that line of the YAML file.")
    if place.is_dir():
        return find_files(place)
    return [place.parent / line.strip() for line in read_text(place).splitlines() if line.strip()]


def _label_folder(image: Path) -> Path:
    """labels/ mirrors the last images/ in the path. Without one, labels lie beside the images."""
    for parent in image.parents:
        if parent.name.lower() == "images":
            twins = [path for path in parent.parent.iterdir() if path.name.lower() == "labels"]
            return twins[0] / image.parent.relative_to(parent) if twins else image.parent
    return image.parent


def _boxes(path: Path, names: dict[int, str], size: Size, strays: Counter[str] | None) -> list[Box]:
    """A class that has no name is counted in `strays`, or else is an error."""
    boxes, (height, width) = [], size
    for number, line in enumerate(read_text(path).splitlines(), start=1):
        if not line.strip():
            continue
        try:
            label, *values = map(float, line.split())
        except ValueError:
            label, values = -1, []
        if len(values) == 4:
            x, y, w, h = values
            values = [x - w / 2, y - h / 2, x + w / 2, y + h / 2]
        if len(values) < 4 or len(values) % 2 or not all(abs(value) < 2 for value in values):
            raise UserError(f"{path}, line {number}: expected a class, then a box or a polygon scaled from 0 to 1.")
        if label not in names and strays is not None:
            strays["held-out boxes dropped, their class having no name in the YAML file"] += 1
            continue
        if label not in names:
            raise UserError(f"{path}, line {number}: class {label:g} is not among the YAML file's {len(names)} names.")
        xs, ys = values[::2], values[1::2]
        boxes.append(Box(names[int(label)], (min(xs) * width, min(ys) * height, max(xs) * width, max(ys) * height)))
    return boxes


def _samples(images: list[Path], names: dict[int, str], root: Path, split: str, notes: Counter[str]) -> list[Sample]:
    strays = None if split == "train" else notes  # in train, they would mean that the names belong to other labels
    folders = {parent: _label_folder(image) for parent, image in {image.parent: image for image in images}.items()}
    labels = {
        (path.parent, canonical(path.stem)): path
        for folder in set(folders.values())
        for path in find_files(folder, {".txt"})
        if path.name != "classes.txt"
    }
    samples, used = [], set()
    for image in images:
        label, size = labels.get((folders[image.parent], canonical(image.stem))), displayed_size(image)
        notes["images with no label file, kept as background"] += label is None
        used.add(label)
        boxes = clean_boxes(_boxes(label, names, size, strays), size, notes) if label else ()
        samples.append(Sample(Path(os.path.relpath(image, root)).as_posix(), image, boxes=boxes))
    notes["label files ignored, having no image"] += len(set(labels.values()) - used)
    return samples


def read(path: Path) -> Dataset | None:
    candidates = sorted(path.iterdir()) if path.is_dir() else [path]
    # BaseLoader keeps text as text: a class called "no" or "007" is not a boolean or a number.
    parsed = {
        file: parse(file, lambda text: yaml.load(text, yaml.BaseLoader), yaml.YAMLError)
        for file in candidates
        if file.suffix.lower() in SUFFIXES and not is_junk(file.name)
    }
    configs = {file: raw for file, raw in parsed.items() if isinstance(raw, dict) and "names" in map(str.lower, raw)}
    if not configs:
        return None
    if len(configs) > 1:
        raise UserError(f"{path} holds {' and '.join(file.name for file in configs)}. Pass one of them as --data.")
    ((file, raw),) = configs.items()
    entries = {SPLIT_ALIASES.get(key.lower(), key.lower()): value for key, value in raw.items()}
    config = validate(_Config, {key: value for key, value in entries.items() if value not in ("null", "~")}, file)
    numbered = config.names if isinstance(config.names, dict) else dict(enumerate(config.names))
    names = {number: canonical(name) for number, name in sorted(numbered.items())}
    notes: Counter[str] = Counter()
    splits, seen = {}, set[Path]()
    for split, entry in (("train", config.train), ("val", config.val), ("test", config.test)):
        places = filter(None, [entry] if isinstance(entry, str) else entry)
        images = [image for place in places for image in _images(place, split, config.path, file.parent)]
        fresh = [image for image in images if image not in seen]
        notes["images listed in two splits, kept in the first"] += len(images) - len(fresh)
        seen.update(fresh)
        splits[split] = _samples(fresh, names, file.parent, split, notes)
    return Dataset(file.parent.name, "detect", list(dict.fromkeys(names.values())), splits, notes)
