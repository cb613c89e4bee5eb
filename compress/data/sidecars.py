"""Layouts with one annotation file for each image, which has the image's name."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from compress.data.dataset import Box, Dataset, Sample, from_samples, key_of
from compress.data.images import find_files
from compress.data.names import canonical, split_named_in
from compress.errors import UserError

MASK_FOLDERS = {"mask", "masks", "gt", "ground_truth", "groundtruth", "segmentationclass", "segmentationobject"}
BOX_FOLDERS = {"bbox", "bboxes", "boxes"}
UNPAIRED = "entries ignored, lacking an image or its annotation"
Reader = Callable[[Path, Path, Counter[str]], tuple[Box, ...]]  # the boxes of an annotation file, on its image


def by_stem(files: Iterable[Path]) -> dict[str, list[Path]]:
    groups = defaultdict(list)
    for file in files:
        groups[canonical(file.stem)].append(file)
    return groups


def _nearest(file: Path, namesakes: Sequence[Path], root: Path) -> Path | None:
    """The namesake whose folders differ least from the file's, and which is in no other split.

    Of two as near, one in masks/ is not the image, and one in bboxes/ is the annotation.
    """
    own = file.parent.relative_to(root)

    def distance(other: Path) -> tuple[int, bool, bool]:
        folders, name = other.parent.relative_to(root).parts, other.parent.name.lower()
        return len(set(folders) ^ set(own.parts)), name in MASK_FOLDERS, name not in BOX_FOLDERS

    def compatible(other: Path) -> bool:
        splits = split_named_in(own), split_named_in(other.parent.relative_to(root))
        return None in splits or splits[0] == splits[1]

    ranked = [other for other in namesakes if other.parent == file.parent]
    ranked = ranked or sorted(filter(compatible, namesakes), key=distance)
    if len(ranked) > 1 and distance(ranked[0]) == distance(ranked[1]):
        raise UserError(f"{file} could belong to {ranked[0]} or to {ranked[1]}. Rename or remove one of them.")
    return ranked[0] if ranked else None


def pair(images: Iterable[Path], annotations: Iterable[Path], root: Path) -> dict[Path, Path]:
    """The annotation of each image that has one. A file name inside an annotation is too often wrong to be of use."""
    images_named = by_stem(images)
    pairs: dict[Path, Path] = {}
    for stem, namesakes in by_stem(annotations).items():
        claims = defaultdict(list)
        for annotation in namesakes:
            if image := _nearest(annotation, images_named.get(stem, []), root):
                claims[image].append(annotation)
        pairs |= {image: _nearest(image, claimants, root) or claimants[0] for image, claimants in claims.items()}
    return pairs


def read(root: Path, suffix: str, recognise: Callable[[Path], bool], boxes: Reader) -> Dataset | None:
    """Annotations beside their images or in any folder of their own. Folders such as train/ give the splits."""
    annotations = find_files(root, {suffix}) if root.is_dir() else []
    images = find_files(root) if annotations else []
    stems = by_stem(images)
    if not any(recognise(file) for file in annotations if canonical(file.stem) in stems):
        return None
    pairs = pair(images, annotations, root)
    splits: dict[str, list[Sample]] = {}
    notes = Counter({UNPAIRED: len(images) + len(annotations) - 2 * len(pairs)})
    for image, annotation in sorted(pairs.items()):
        named = (split_named_in(file.parent.relative_to(root)) for file in (image, annotation))
        sample = Sample(key_of(image, root), image, boxes=boxes(annotation, image, notes))
        splits.setdefault(next(filter(None, named), "train"), []).append(sample)
    return from_samples(root.name, "detect", splits, notes)
