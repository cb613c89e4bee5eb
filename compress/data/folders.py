"""Class folders, with or without split folders above them."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from compress.data.dataset import Dataset, Sample, from_samples
from compress.data.images import find_files
from compress.data.names import SPLIT_ALIASES, class_name, split_named_in
from compress.data.stray_annotations import stray_annotations
from compress.errors import UserError

Parts = tuple[str, ...]  # an image's path below the dataset's folder


def _split_folders(paths: Sequence[Parts], root: Path) -> dict[str, str]:
    """The split of each top folder that is one. In bus/, car/ and train/, none is: a split holds class folders."""
    loose = Counter(parts[0] for parts in paths if len(parts) == 2)
    nested = Counter(parts[0] for parts in paths if len(parts) > 2)
    tops = sorted({*loose, *nested})
    exact = {name: SPLIT_ALIASES[name.lower()] for name in tops if name.lower() in SPLIT_ALIASES}
    if len(exact) == len(tops):
        return exact
    hold_folders = [name for name in tops if nested[name] > loose[name]]
    worded = {name: split for name in hold_folders if (split := split_named_in(name))}  # as in train_set, test_set
    if "train" in worded.values() and len(set(worded.values())) == len(worded) > 1:
        return worded | exact
    train = next((name for name in hold_folders if exact.get(name) == "train"), None)
    if train is None:
        return {}
    if len(exact) == 1 and (other := next((name for name in hold_folders if name != train), None)):
        raise UserError(
            f"{root / train} could be a class like {other}, or the training split. If it is the split, call the "
            "held-out folder val or test, or pass the split alone as --data. If it is a class, rename it."
        )
    return exact


def _drop_unlabelled(splits: dict[str, list[Sample]], root: Path, notes: Counter[str]) -> None:
    """A held-out split that shares no class with train, such as test/images/, has no labels."""
    known = {sample.label for sample in splits.get("train", ())}
    for split in [split for split in splits if known and split != "train"]:
        labels = sorted({sample.label for sample in splits[split]})
        if known.isdisjoint(labels) and len(labels) > 1:
            raise UserError(
                f"{root}: none of the {split} split's classes, such as '{labels[0]}', is among those of train, "
                f"such as '{min(known)}'. Give their folders the same names."
            )
        if known.isdisjoint(labels):
            notes[f"{split} images ignored, '{labels[0]}' being no class of train"] += len(splits.pop(split))


def read(root: Path) -> Dataset | None:
    images = find_files(root) if root.is_dir() else []
    paths = [image.relative_to(root).parts for image in images]
    split_of = _split_folders(paths, root)
    splits: dict[str, list[Sample]] = {}
    notes: Counter[str] = Counter()
    for image, parts in zip(images, paths, strict=True):
        split, below = (split_of.get(parts[0]), parts[1:]) if split_of else ("train", parts)
        if split is None or len(below) < 2:
            notes["images ignored, being outside any class folder"] += 1
        else:
            splits.setdefault(split, []).append(Sample("/".join(parts), image, class_name(below[0], image.parent)))
    samples = [sample for part in splits.values() for sample in part]
    if images and (annotation := next(stray_annotations(root, images, samples), None)):
        raise UserError(
            f"{annotation} annotates the images, so the folders in {root} are not taken for classes. Boxes are read "
            "from COCO, VOC, LabelMe, and YOLO with its data.yaml or classes.txt. If the folders are the classes, "
            "move the annotations out."
        )
    _drop_unlabelled(splits, root, notes)
    return from_samples(root.name, "classify", splits, notes) if splits else None


def read_unlabelled(root: Path) -> Dataset | None:
    """Every image below `root`, with no classes. Top folders such as train/ and val/ give the splits."""
    images = find_files(root) if root.is_dir() else []
    paths = [image.relative_to(root).parts for image in images]
    tops = {parts[0] for parts in paths if len(parts) > 1}
    split_of = {name: SPLIT_ALIASES[name.lower()] for name in tops if name.lower() in SPLIT_ALIASES}
    if "train" not in split_of.values():
        split_of = {}
    splits: dict[str, list[Sample]] = {}
    for image, parts in zip(images, paths, strict=True):
        splits.setdefault(split_of.get(parts[0], "train"), []).append(Sample("/".join(parts), image))
    return Dataset(root.name, "classify", [], splits) if splits else None
