"""Datasets by name or path. A data folder is only ever read."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from compress.data import (
    arrays,
    coco,
    darknet,
    folders,
    labelme,
    mini_imagenet,
    named,
    synthetic,
    tiny_imagenet,
    voc,
    yolo,
)
from compress.data.dataset import Dataset, complete_splits
from compress.errors import UserError, suggestion

NAMED: dict[str, Callable[[], Dataset]] = {
    "digits": named.digits,
    "shapes": synthetic.pictures,
    "synthetic": synthetic.scenes,
    "cifar10": partial(named.cifar, 10),
    "cifar100": partial(named.cifar, 100),
    "food101": named.food101,
    "voc": named.pascal_voc,
}
YIELDING = ("shapes",)  # to a folder of that name, which is what they meant in release 0.2.0
# Each returns None for a path in another layout. Class folders are tried last, because they match almost anything.
LAYOUTS = (
    arrays.read,
    yolo.read,
    voc.read,
    coco.read,
    voc.read_loose,
    labelme.read,
    darknet.read,
    mini_imagenet.read,
    tiny_imagenet.read,
)


class NoLabels(UserError):
    """The path is not a labelled dataset, though it may hold images."""


def _read(path: Path, need_labels: bool) -> Dataset:
    if not path.exists():
        raise UserError(
            f"There is no dataset at '{path}'.{suggestion(str(path), NAMED)} Give a path, or one of {', '.join(NAMED)}."
        )
    real = path.resolve()
    if real.is_file() and real.suffix != path.suffix:  # a link into a cache, whose files are named by their hashes
        real = path.parent.resolve() / path.name
    for layout in (*LAYOUTS, folders.read if need_labels else folders.read_unlabelled):
        if dataset := layout(real):
            return dataset
    if not need_labels:
        raise UserError(f"Found no images in {path}. Check the path.")
    raise NoLabels(
        f"Found no labelled images in {path}. Use class folders, an .npz, Mini-ImageNet's CSVs, "
        "or a folder in the COCO, VOC, YOLO or LabelMe layout."
    )


def is_named(data: object, folder: Path = Path()) -> bool:
    """Whether it is built-in data, and not a path in `folder`."""
    return isinstance(data, str) and data in NAMED and not (data in YIELDING and (folder / data).is_dir())


def open_dataset(data: str | Path, *, need_labels: bool = True) -> Dataset:
    """The dataset of that name or at that path, with its missing splits made. Write ./voc for a folder called voc.

    Without `need_labels`, any folder of images will do. Annotations still decide which images are in which split.
    """
    dataset = NAMED[str(data)]() if is_named(data) else _read(Path(data).expanduser(), need_labels)
    dataset.splits = complete_splits(dataset.splits)
    if not need_labels:
        return dataset
    if dataset.task == "detect" and not any(sample.boxes for part in dataset.splits.values() for sample in part):
        raise UserError(f"{data} yields no boxes. Check that its annotations match its images.\n{dataset.summary()}")
    if dataset.task == "classify" and len(dataset.classes) < 2:
        raise NoLabels(
            f"{data} has fewer than two classes: {dataset.classes}. Check the path, and any annotation files."
        )
    return dataset
