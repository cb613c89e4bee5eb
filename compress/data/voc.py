"""Pascal VOC: Annotations/, JPEGImages/ and ImageSets/Main/, or several such years side by side."""

from collections import Counter
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from compress.data.dataset import SPLIT_ALIASES, Box, Dataset, Sample, canonical, clean_boxes
from compress.data.images import displayed_size, find_files, subfolders
from compress.errors import UserError
from compress.files import read_text

MAX_XML_BYTES = 16 << 20


def _child(folder: Path, *names: str) -> Path | None:
    return next((path for path in subfolders(folder) if path.name.lower() in names), None)


def _box(item: Element, path: Path) -> Box:
    name = canonical((item.findtext("name") or "").strip())
    edges = [item.findtext(f"bndbox/{edge}", "") for edge in ("xmin", "ymin", "xmax", "ymax")]
    try:
        left, top, right, bottom = map(float, edges)
    except ValueError as error:
        raise UserError(f"{path}: the bndbox of '{name}' needs four numbers, not {edges}.") from error
    if not name:
        raise UserError(f"{path}: an object has no name.")
    difficult = item.findtext("difficult", "").strip().lower() in ("1", "true")
    if right > left and bottom > top:  # VOC counts pixels from 1, and includes both ends
        left, top = max(left - 1, min(left, 0)), max(top - 1, min(top, 0))
    return Box(name, (left, top, right, bottom), difficult)


def _boxes(path: Path) -> list[Box]:
    if path.stat().st_size > MAX_XML_BYTES:
        raise UserError(f"{path} is larger than the limit of {MAX_XML_BYTES >> 20} MiB for one image's annotation.")
    try:
        root = ElementTree.parse(path).getroot()
    except DefusedXmlException as error:
        raise UserError(f"{path} declares XML entities, which are never expanded. Remove its DOCTYPE.") from error
    except (ParseError, ValueError, LookupError) as error:
        raise UserError(f"{path} is not well-formed XML: {error}.") from error
    if root is None or root.tag != "annotation":
        raise UserError(f"{path} is not a VOC annotation: its root element must be a plain <annotation>.")
    return [_box(item, path) for item in root.findall("object")]  # an object's <part> boxes are not objects


def _listed(year: Path, stems: dict[str, Path], pooled: bool) -> dict[str, str]:
    """The split of each listed image. Several years follow VOC's protocol: all of trainval is for training."""
    sets = _child(year, "imagesets")
    folder = sets and (_child(sets, "main") or sets)
    files = {path.stem.lower(): path for path in find_files(folder, {".txt"})} if folder else {}
    splits = {}
    for name, split in {"trainval": "train", **SPLIT_ALIASES}.items():
        if name in files and not (pooled and split == "val" and "trainval" in files):
            for line in filter(None, map(str.strip, canonical(read_text(files[name])).splitlines())):
                splits[line if line in stems else Path(line).stem if Path(line).stem in stems else line] = split
    return splits


def _read_year(year: Path, root: Path, pooled: bool, splits: dict[str, list[Sample]], notes: Counter[str]) -> None:
    def by_stem(files: list[Path]) -> dict[str, Path]:  # <filename> is too often wrong to be of use
        return {canonical(path.stem): path for path in files}

    images = by_stem(find_files(_child(year, "jpegimages", "images") or year))
    annotations = by_stem(find_files(_child(year, "annotations") or year, {".xml"}))
    listed = _listed(year, images, pooled)
    notes["images ignored, being in no split list"] += len(images.keys() - listed.keys()) if listed else 0
    for stem, split in sorted((listed or dict.fromkeys(images | annotations, "train")).items()):
        if stem not in images or stem not in annotations:
            notes["entries ignored, lacking an image or its annotation"] += 1
            continue
        boxes = clean_boxes(_boxes(annotations[stem]), displayed_size(images[stem]), notes)
        splits.setdefault(split, []).append(
            Sample(images[stem].relative_to(root).as_posix(), images[stem], boxes=boxes)
        )


def read(root: Path) -> Dataset | None:
    def is_year(folder: Path) -> bool:
        annotations = _child(folder, "annotations")
        return annotations is not None and any(path.suffix.lower() == ".xml" for path in annotations.iterdir())

    if not root.is_dir():
        return None
    years = [root] if is_year(root) else list(filter(is_year, subfolders(_child(root, "vocdevkit") or root)))
    if not years:
        return None
    splits: dict[str, list[Sample]] = {}
    notes: Counter[str] = Counter()
    for year in years:
        found: dict[str, list[Sample]] = {}
        _read_year(year, root, len(years) > 1, found, notes)
        for split, samples in found.items():  # the "years" may be train/, val/ and test/
            splits.setdefault(SPLIT_ALIASES.get(year.name.lower(), split) if year != root else split, []).extend(
                samples
            )
    classes = sorted({box.label for samples in splits.values() for sample in samples for box in sample.boxes})
    return Dataset(root.name, "detect", classes, splits, notes)
