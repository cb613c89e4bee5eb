"""Datasets by name or path. A data folder is only ever read."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from compress.data import arrays, coco, folders, mini_imagenet, named, synthetic, voc, yolo
from compress.data.dataset import Dataset, complete_splits
from compress.errors import UserError, suggestion

NAMED: dict[str, Callable[[], Dataset]] = {
    "digits": named.digits,
    "synthetic": synthetic.scenes,
    "cifar10": partial(named.cifar, 10),
    "cifar100": partial(named.cifar, 100),
    "food101": named.food101,
    "voc": named.pascal_voc,
}
# Each returns None for a path in another layout. Class folders come last, because they match almost anything.
LAYOUTS = (arrays.read, yolo.read, voc.read, coco.read, mini_imagenet.read, folders.read)


def _read(path: Path) -> Dataset:
    if not path.exists():
        raise UserError(
            f"There is no dataset at '{path}'.{suggestion(str(path), NAMED)} Give a path, or one of {', '.join(NAMED)}."
        )
    for layout in LAYOUTS:
        if dataset := layout(path.resolve()):
            return dataset
    raise UserError(
        f"Found no labelled images in {path}. Use class folders, an .npz, Mini-ImageNet's CSVs, "
        "or a folder in the COCO, VOC or YOLO layout."
    )


def open_dataset(data: str | Path) -> Dataset:
    """The dataset of that name or at that path, with its missing splits made. Write ./voc for a folder called voc."""
    dataset = NAMED[data]() if isinstance(data, str) and data in NAMED else _read(Path(data).expanduser())
    dataset.splits = complete_splits(dataset.splits)
    if dataset.task == "detect" and not any(sample.boxes for part in dataset.splits.values() for sample in part):
        raise UserError(f"{data} yields no boxes. Check that its annotations match its images.\n{dataset.summary()}")
    if dataset.task == "classify" and len(dataset.classes) < 2:
        raise UserError(
            f"{data} has fewer than two classes: {dataset.classes}. Check the path, and any annotation files."
        )
    return dataset
