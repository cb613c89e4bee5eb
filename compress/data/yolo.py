"""YOLO as Ultralytics has it: a YAML file that names the classes and the splits."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import yaml
from pydantic import BaseModel, Field, PositiveInt

from compress.data.dataset import SPLITS, Dataset
from compress.data.images import find_files, is_junk, subfolders
from compress.data.names import SPLIT_ALIASES, class_name
from compress.data.yolo_labels import Schema, labelled
from compress.errors import UserError
from compress.files import parse, read_text, validate

SUFFIXES = (".yaml", ".yml")
MAX_CLASSES = 100_000


class _Config(BaseModel):
    names: dict[int, str] | list[str] = []
    nc: int = Field(0, ge=0, le=MAX_CLASSES)
    kpt_shape: tuple[PositiveInt, PositiveInt] = (0, 0)
    path: str = ""
    train: str | list[str] = ""
    val: str | list[str] = ""
    test: str | list[str] = ""


def _first_existing(paths: Iterable[Path]) -> Path | None:
    found = next(filter(os.path.exists, paths), None)
    return found and Path(os.path.normpath(found))


def _tails(named: Path, root: Path) -> Iterator[Path]:
    """Exports name paths as they were on the exporting machine, so ever shorter tails of them are tried."""
    for start in range(len(named.parts)):
        tail = Path(os.path.normpath(root.joinpath(*named.parts[start:])))
        if tail.is_relative_to(root) and tail != root / "images":  # which is the parent of all splits
            yield tail


def listed_images(listing: Path, root: Path) -> list[Path]:
    """The images that a text file names, one on each line."""
    images = []
    for number, line in enumerate(read_text(listing).splitlines(), start=1):
        if line.strip():
            named = Path(line.strip().replace("\\", "/"))
            image = _first_existing((listing.parent / named, root / named)) or _first_existing(_tails(named, root))
            if image is None:
                raise UserError(f"{listing}, line {number}: there is no image '{line.strip()}'. Correct or remove it.")
            images.append(image)
    return images


def locate(entry: str, split: str, origin: Path, base: str = "") -> Path:
    """The folder or the list that `origin` gives for a split: where it says, or failing that somewhere like it."""
    root, named = origin.parent, Path(base.replace("\\", "/"), entry.replace("\\", "/")).expanduser()
    renamed = (folder for folder in subfolders(root) if SPLIT_ALIASES.get(folder.name.lower()) == split)
    # Where `base` is the dataset's folder on another machine, the entry itself still holds.
    own = [root / entry] if base and not entry.startswith("..") else []
    place = _first_existing((root / named, *_tails(named, root), *own, *renamed))
    if place is None:
        raise UserError(f"The {split} images '{entry}' are not in {root}. Correct that line of {origin.name}.")
    return place


def _images(entries: str | list[str], split: str, origin: Path, base: str) -> list[Path]:
    places: dict[Path, str] = {}
    for entry in filter(None, [entries] if isinstance(entries, str) else entries):
        place = locate(entry, split, origin, base)
        if Path(other := places.setdefault(place, entry)) != Path(entry):
            raise UserError(f"{origin}: '{other}' and '{entry}' both lead to {place}. Correct the one that has moved.")
    groups = (find_files(place) if place.is_dir() else listed_images(place, origin.parent) for place in places)
    return [image for images in groups for image in images]


def _describes_data(raw: object) -> bool:
    """A model's YAML file has `nc` too, but no splits."""
    keys = {SPLIT_ALIASES.get(key.lower(), key.lower()) for key in raw} if isinstance(raw, dict) else set()
    return "names" in keys or ("nc" in keys and not keys.isdisjoint(SPLITS))


def read(path: Path) -> Dataset | None:
    candidates = sorted(path.iterdir()) if path.is_dir() else [path]
    # BaseLoader keeps text as text: a class called "no" or "007" is not a boolean or a number.
    parsed = {
        file: parse(file, lambda text: yaml.load(text, yaml.BaseLoader), yaml.YAMLError)
        for file in candidates
        if file.suffix.lower() in SUFFIXES and not is_junk(file.name)
    }
    configs = {file: raw for file, raw in parsed.items() if _describes_data(raw)}
    if not configs:
        return None
    if len(configs) > 1:
        raise UserError(f"{path} holds {' and '.join(file.name for file in configs)}. Pass one of them as --data.")
    ((file, raw),) = configs.items()
    entries = {SPLIT_ALIASES.get(key.lower(), key.lower()): value for key, value in raw.items()}
    config = validate(_Config, {key: value for key, value in entries.items() if value not in ("", "null", "~")}, file)
    given = config.names or list(map(str, range(config.nc)))
    numbered = given if isinstance(given, dict) else dict(enumerate(given))
    names = {number: class_name(name, file) for number, name in sorted(numbered.items())}
    keypoints, values_each = config.kpt_shape
    listed = {split: _images(getattr(config, split), split, file, config.path) for split in SPLITS}
    return labelled(file.parent, listed, Schema(names, file, keypoints * values_each))
