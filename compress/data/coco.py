"""COCO: one JSON file per split, in annotations/, in the dataset's folder, or beside each split's images."""

import json
import re
from collections import Counter, defaultdict
from pathlib import Path, PureWindowsPath

from pydantic import BaseModel

from compress.data.dataset import SPLIT_ALIASES, Box, Dataset, Sample, canonical, clean_boxes
from compress.data.images import displayed_size, find_files, is_junk, subfolders
from compress.errors import UserError
from compress.files import parse, validate

OTHER_TASKS = ("captions_", "person_keypoints_", "stuff_", "panoptic_")  # what COCO's own download has as well


class _Image(BaseModel):
    id: int | str
    file_name: str


class _Category(BaseModel, coerce_numbers_to_str=True, str_strip_whitespace=True):
    id: int | str
    name: str


class _Annotation(BaseModel):
    image_id: int | str
    category_id: int | str
    bbox: tuple[float, float, float, float]
    iscrowd: bool = False


class _File(BaseModel):
    images: list[_Image]
    categories: list[_Category] = []
    annotations: list[_Annotation] = []


def _split_named_in(text: str) -> str | None:
    return next((SPLIT_ALIASES[word] for word in re.findall("[a-z]+", text.lower()) if word in SPLIT_ALIASES), None)


def _locate(name: str, split: str, files: dict[str, list[Path]], root: Path) -> Path | None:
    """The file that `file_name` means: tools write it relative to all sorts of places, or absolute."""
    wanted = PureWindowsPath(canonical(name).lower()).parts  # takes either slash

    def likeness(path: Path) -> tuple[bool, bool]:
        relative = path.relative_to(root)
        tail = PureWindowsPath(canonical(str(relative)).lower()).parts[-len(wanted) :]
        return tail == wanted, _split_named_in(str(relative.parent)) == split

    ranked = sorted(files.get(wanted[-1] if wanted else "", ()), key=likeness, reverse=True)
    if len(ranked) > 1 and likeness(ranked[0]) == likeness(ranked[1]):
        raise UserError(f"'{name}' could be {ranked[0]} or {ranked[1]}. Put the folder in its file_name.")
    return ranked[0] if ranked else None


def _boxes_by_image(content: _File, path: Path) -> dict[str, list[Box]]:
    names = {str(category.id): canonical(category.name) for category in content.categories}
    if len({str(image.id) for image in content.images}) < len(content.images):
        raise UserError(f"{path}: two images share an id, so their boxes cannot be told apart.")
    boxes = defaultdict(list)
    for item in content.annotations:
        if str(item.category_id) not in names:
            raise UserError(f"{path}: an annotation has category_id {item.category_id}, which 'categories' lacks.")
        x, y, width, height = item.bbox
        boxes[str(item.image_id)].append(Box(names[str(item.category_id)], (x, y, x + width, y + height), item.iscrowd))
    return boxes


def read(root: Path) -> Dataset | None:
    if not root.is_dir():
        return None
    folders = [folder for folder in subfolders(root) if folder.name.lower() in ("annotations", *SPLIT_ALIASES)]
    paths = [path for folder in (root, *folders) for path in sorted(folder.iterdir()) if path.suffix.lower() == ".json"]
    splits: dict[str, list[Sample]] = {}
    notes: Counter[str] = Counter()
    files: dict[str, list[Path]] = defaultdict(list)
    for path in paths:
        if is_junk(path.name) or path.name.startswith(OTHER_TASKS):
            continue
        raw = parse(path, json.loads)
        if not isinstance(raw, dict) or "images" not in raw:
            continue
        content = validate(_File, raw, path)
        split = _split_named_in(path.stem) or (path.parent != root and _split_named_in(path.parent.name)) or "train"
        if not content.annotations and split == "test":
            notes["test images ignored, having no annotations"] += len(content.images)
            continue
        if not content.annotations:
            raise UserError(f"{path} has no 'annotations', so it yields no boxes. Export it with its labels.")
        if split in splits:
            raise UserError(f"{path} is a second file for the {split} split. Keep one each for train, val and test.")
        for image_file in [] if files else find_files(root):
            files[canonical(image_file.name).lower()].append(image_file)
        boxes, splits[split] = _boxes_by_image(content, path), []
        for image in content.images:
            file, own = _locate(image.file_name, split, files, root), boxes.pop(str(image.id), [])
            if file is None:
                notes["images ignored, being listed but not found"] += 1
                continue
            cleaned = clean_boxes(own, displayed_size(file), notes)
            splits[split].append(Sample(file.relative_to(root).as_posix(), file, boxes=cleaned))
        notes["boxes dropped, belonging to no listed image"] += sum(map(len, boxes.values()))
        if not splits[split]:
            raise UserError(f"None of the images that {path} lists is in {root}.")
    classes = sorted({box.label for samples in splits.values() for sample in samples for box in sample.boxes})
    return Dataset(root.name, "detect", classes, splits, notes) if splits else None
