"""Class folders, with or without split folders above them."""

from collections import Counter
from pathlib import Path

from compress.data.dataset import SPLIT_ALIASES, Dataset, Sample, canonical
from compress.data.images import find_files, subfolders


def split_folders(root: Path) -> list[tuple[str, Path]]:
    return [(SPLIT_ALIASES[path.name.lower()], path) for path in subfolders(root) if path.name.lower() in SPLIT_ALIASES]


def read(root: Path) -> Dataset | None:
    if not root.is_dir():
        return None
    parts = split_folders(root)
    if "train" not in dict(parts) and len(parts) < len(subfolders(root)):
        parts = [("train", root)]  # "test" is just the name of a class
    splits: dict[str, list[Sample]] = {}
    notes: Counter[str] = Counter()
    for path in find_files(root):
        split, folder = next(((split, folder) for split, folder in parts if path.is_relative_to(folder)), ("", path))
        below = path.relative_to(folder).parts
        if len(below) < 2:
            notes["images ignored, being outside any class folder"] += 1
        else:
            splits.setdefault(split, []).append(Sample(path.relative_to(root).as_posix(), path, canonical(below[0])))
    classes = sorted({sample.label for samples in splits.values() for sample in samples})
    return Dataset(root.name, "classify", classes, splits, notes) if classes else None
