"""COCO: one JSON file per split, in annotations/, in the dataset's folder, or beside each split's images."""

import json
import os
from collections import Counter, defaultdict
from functools import cached_property
from pathlib import Path, PureWindowsPath

from pydantic import BaseModel

from compress.data.boxes import placed
from compress.data.dataset import Box, Dataset, Sample, from_samples, key_of
from compress.data.images import find_files, is_junk, subfolders
from compress.data.names import SPLIT_ALIASES, canonical, class_name, split_named_in
from compress.errors import UserError
from compress.files import parse, validate

OTHER_TASKS = ("captions_", "person_keypoints_", "stuff_", "panoptic_")  # what COCO's own download has as well


class _Image(BaseModel):
    id: int | str
    file_name: str
    height: float | None = None
    width: float | None = None


class _Category(BaseModel, coerce_numbers_to_str=True):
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


def _parts(path: str | Path) -> tuple[str, ...]:
    return PureWindowsPath(canonical(str(path)).lower()).parts  # takes either slash


class _Finder:
    """Finds the file that a `file_name` means: tools write it relative to all sorts of places, or absolute."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.by_name = defaultdict(list)
        for file in find_files(root):
            self.by_name[_parts(file.name)[-1]].append(file)

    @cached_property
    def _split_of(self) -> dict[Path, str | None]:
        folders = {file.parent for files in self.by_name.values() for file in files}
        return {folder: split_named_in(folder.relative_to(self.root)) for folder in folders}

    @cached_property
    def _folder_names(self) -> set[str]:
        return {_parts(folder.name)[-1] for folder in self._split_of if folder != self.root}

    @cached_property
    def _splits_with_folders(self) -> set[str | None]:
        return set(self._split_of.values())

    def _could_be(self, file: Path, wanted: tuple[str, ...], split: str) -> bool:
        """A missing file must not be taken for its namesake in another video's or another split's folder."""
        if len(wanted) > 1 and wanted[-2] in self._folder_names:
            return _parts(file)[-2] == wanted[-2]
        return self._split_of[file.parent] in (split, None) or split not in self._splits_with_folders

    def locate(self, name: str, split: str, annotations: Path) -> Path | None:
        for base in (annotations.parent, self.root):
            if os.path.isfile(named := base / name.replace("\\", "/")):  # noqa: PTH113 (False for a name too long)
                return Path(os.path.normpath(named))
        wanted = _parts(name)

        def likeness(file: Path) -> tuple[bool, bool]:
            return _parts(file.relative_to(self.root))[-len(wanted) :] == wanted, self._split_of[file.parent] == split

        namesakes = self.by_name.get(wanted[-1], []) if wanted else []
        ranked = sorted((file for file in namesakes if self._could_be(file, wanted, split)), key=likeness, reverse=True)
        if len(ranked) > 1 and likeness(ranked[0]) == likeness(ranked[1]):
            raise UserError(f"'{name}' could be {ranked[0]} or {ranked[1]}. Put the folder in its file_name.")
        return ranked[0] if ranked else None


def _boxes_by_image(content: _File, path: Path) -> dict[str, list[Box]]:
    used = {str(item.category_id) for item in content.annotations}
    names: dict[str, str] = {}
    for category in content.categories:
        if str(category.id) in used:
            name = class_name(category.name, path)
            if names.setdefault(str(category.id), name) != name:
                raise UserError(f"{path}: two categories share the id {category.id}. Give each its own.")
    if len({str(image.id) for image in content.images}) < len(content.images):
        raise UserError(f"{path}: two images share an id, so their boxes cannot be told apart.")
    boxes = defaultdict(list)
    for item in content.annotations:
        if str(item.category_id) not in names:
            raise UserError(f"{path}: an annotation has category_id {item.category_id}, which 'categories' lacks.")
        x, y, width, height = item.bbox
        box = Box(names[str(item.category_id)], (x, y, x + width, y + height), item.iscrowd, item.iscrowd)
        boxes[str(item.image_id)].append(box)
    return boxes


def _samples(content: _File, path: Path, split: str, finder: _Finder, notes: Counter[str]) -> list[Sample]:
    boxes, samples = _boxes_by_image(content, path), []
    for image in content.images:
        file, own = finder.locate(image.file_name, split, path), boxes.pop(str(image.id), [])
        if file is None:
            notes["images ignored, being listed but not found"] += 1
            continue
        stated = image.height or 0, image.width or 0
        samples.append(Sample(key_of(file, finder.root), file, boxes=placed(own, file, stated, path, notes)))
    notes["boxes dropped, belonging to no listed image"] += sum(map(len, boxes.values()))
    if not samples:
        raise UserError(f"None of the images that {path} lists is in {finder.root}.")
    return samples


def read(root: Path) -> Dataset | None:
    if not root.is_dir():
        return None
    folders = [folder for folder in subfolders(root) if folder.name.lower() in ("annotations", *SPLIT_ALIASES)]
    paths = [path for folder in (root, *folders) for path in sorted(folder.iterdir()) if path.suffix.lower() == ".json"]
    splits: dict[str, list[Sample]] = {}
    notes: Counter[str] = Counter()
    finder = None
    for path in paths:
        if is_junk(path.name) or path.name.startswith(OTHER_TASKS):
            continue
        raw = parse(path, json.loads)
        if not isinstance(raw, dict) or "images" not in raw:
            continue
        content = validate(_File, raw, path)
        split = split_named_in(path.stem) or split_named_in(path.parent.relative_to(root)) or "train"
        if not content.annotations and split == "test":
            notes["test images ignored, having no annotations"] += len(content.images)
            continue
        if not content.annotations:
            raise UserError(f"{path} has no 'annotations', so it yields no boxes. Export it with its labels.")
        if split in splits:
            raise UserError(f"{path} is a second file for the {split} split. Keep one each for train, val and test.")
        finder = finder or _Finder(root)
        splits[split] = _samples(content, path, split, finder, notes)
    return from_samples(root.name, "detect", splits, notes) if splits else None
