"""Tiny ImageNet as it unpacks: class folders in train/, and a table of the labels of val/images/."""

from collections import Counter
from pathlib import Path

from compress.data.dataset import Dataset, Sample, from_samples, key_of
from compress.data.images import find_files, subfolders
from compress.data.names import class_name
from compress.errors import UserError
from compress.files import read_text


def _validation(table: Path, root: Path) -> list[Sample]:
    """A common script moves these images into class folders, and leaves the table."""
    images, samples = {image.name: image for image in find_files(table.parent)}, []
    for number, line in enumerate(read_text(table).splitlines(), start=1):
        if cells := line.split():
            if len(cells) < 2 or cells[0] not in images:
                raise UserError(f"{table}, line {number}: expected a file in val/ and its class, not '{line}'.")
            samples.append(Sample(key_of(images[cells[0]], root), images[cells[0]], class_name(cells[1], table)))
    return sorted(samples, key=lambda sample: Path(sample.key))


def read(root: Path) -> Dataset | None:
    table = root / "val" / "val_annotations.txt"
    if not (table.is_file() and (root / "train").is_dir()):
        return None
    train = [
        Sample(key_of(image, root), image, class_name(folder.name, folder))
        for folder in subfolders(root / "train")
        for image in find_files(folder)
    ]
    unlabelled = find_files(root / "test") if (root / "test").is_dir() else []
    notes = Counter({"test images ignored, having no labels": len(unlabelled)})
    return from_samples(root.name, "classify", {"train": train, "val": _validation(table, root)}, notes)
