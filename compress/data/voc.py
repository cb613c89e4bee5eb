"""Pascal VOC: Annotations/, JPEGImages/ and ImageSets/Main/, several such years side by side, or loose XML files."""

from collections import Counter
from pathlib import Path, PureWindowsPath
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from compress.data import sidecars
from compress.data.boxes import placed
from compress.data.dataset import Box, Dataset, Sample, from_samples, key_of
from compress.data.images import SUFFIXES, find_files, subfolders
from compress.data.names import SPLIT_ALIASES, canonical, class_name, split_named_in
from compress.errors import UserError
from compress.files import read_text

MAX_XML_BYTES = 16 << 20
COORDINATES = {"x", "x0", "x1", "cx", "xmin", "point", "points"}  # tags that place an object by other means than bndbox


def _child(folder: Path, *names: str) -> Path | None:
    return next((path for path in subfolders(folder) if path.name.lower() in names), None)


def _parse(path: Path) -> Element:
    if path.stat().st_size > MAX_XML_BYTES:
        raise UserError(f"{path} is larger than the limit of {MAX_XML_BYTES >> 20} MiB for one image's annotation.")
    try:
        root = ElementTree.parse(path).getroot()
    except DefusedXmlException as error:
        raise UserError(f"{path} declares XML entities, which are never expanded. Remove its DOCTYPE.") from error
    except (ParseError, ValueError, LookupError) as error:
        raise UserError(f"{path} is not well-formed XML: {error}.") from error
    assert root is not None
    return root


def _box(item: Element, bndbox: Element | None, path: Path) -> Box:
    name = class_name(item.findtext("name") or "", path)
    edges = [] if bndbox is None else [bndbox.findtext(edge, "") for edge in ("xmin", "ymin", "xmax", "ymax")]
    try:
        left, top, right, bottom = map(float, edges)
    except ValueError as error:
        raise UserError(f"{path}: '{name}' needs a bndbox of four numbers, not {edges}.") from error
    difficult = item.findtext("difficult", "").strip().lower() in ("1", "true")
    if right > left and bottom > top:  # VOC counts pixels from 1, and includes both ends
        left, top = max(left - 1, min(left, 0)), max(top - 1, min(top, 0))
    return Box(name, (left, top, right, bottom), difficult)


def _stated_size(annotation: Element) -> tuple[float, float]:
    try:
        return float(annotation.findtext("size/height", "")), float(annotation.findtext("size/width", ""))
    except ValueError:
        return 0, 0


def _boxes(path: Path, image: Path, notes: Counter[str]) -> tuple[Box, ...]:
    annotation, boxes = _parse(path), []
    if annotation.tag != "annotation":
        raise UserError(f"{path} is not a VOC annotation: its root element must be a plain <annotation>.")
    for item in annotation.findall("object"):  # an object's <part> boxes are not objects
        bndboxes = item.findall("bndbox")
        if not bndboxes and not any(part.tag.lower() in COORDINATES for part in item.iter()):
            notes["objects dropped, having no box"] += 1  # SIRST marks its background images so
            continue
        boxes += [_box(item, bndbox, path) for bndbox in bndboxes] or [_box(item, None, path)]
    return placed(boxes, image, _stated_size(annotation), path, notes)


def _listed(year: Path, pooled: bool) -> dict[str, str]:
    """The split of each listed name. Several years follow VOC's protocol: all of trainval is for training."""
    sets = _child(year, "imagesets")
    folder = sets and (_child(sets, "main") or sets)
    files = {path.stem.lower(): path for path in find_files(folder, {".txt"})} if folder else {}
    splits: dict[str, str] = {}
    for name, split in {"trainval": "train", **SPLIT_ALIASES}.items():
        if name in files and not (pooled and split == "val" and "trainval" in files):
            lines = map(str.strip, canonical(read_text(files[name])).splitlines())
            splits |= dict.fromkeys(filter(None, lines), split)
    return splits


def _named_by(line: str, by_stem: dict[str, list[Path]]) -> list[Path]:
    """A line of a split list may have folders and a suffix."""
    path = PureWindowsPath(line)  # takes either slash
    has_suffix = path.name not in by_stem and path.suffix.lower() in (*SUFFIXES, ".xml")
    namesakes = by_stem.get(path.stem if has_suffix else path.name, [])
    return [image for image in namesakes if canonical(image.parent.name) == path.parent.name] or namesakes


def _read_year(year: Path, root: Path, pooled: bool, notes: Counter[str]) -> list[tuple[str, Sample]]:
    images = find_files(_child(year, "jpegimages") or _child(year, "images") or year)
    annotations = find_files(_child(year, "annotations") or year, {".xml"})
    pairs = sidecars.pair(images, annotations, year)
    split_of: dict[Path, str] = {}
    if listed := _listed(year, pooled):
        by_stem = sidecars.by_stem(pairs)
        for line, split in listed.items():
            named = _named_by(line, by_stem)
            if len(named) > 1:
                raise UserError(f"'{line}' in {year}'s split lists could be {named[0]} or {named[1]}. Add its folder.")
            notes[sidecars.UNPAIRED] += not named
            split_of |= dict.fromkeys(named, split)
        notes["images ignored, being in no split list"] += len(pairs) - len(split_of)
    else:
        split_of = {image: split_named_in(image.parent.relative_to(year)) or "train" for image in pairs}
        notes[sidecars.UNPAIRED] += len(images) + len(annotations) - 2 * len(pairs)
    return [
        (split_of[image], Sample(key_of(image, root), image, boxes=_boxes(pairs[image], image, notes)))
        for image in sorted(split_of, key=lambda image: (canonical(image.stem), image))
    ]


def _is_year(folder: Path) -> bool:
    annotations = _child(folder, "annotations")
    if annotations is None:
        return False
    has_lists = _child(folder, "imagesets") is not None
    files = find_files(annotations, {".xml"}) if has_lists else annotations.iterdir()
    return any(path.suffix.lower() == ".xml" for path in files)


def read(root: Path) -> Dataset | None:
    if not root.is_dir():
        return None
    years = [root] if _is_year(root) else list(filter(_is_year, subfolders(_child(root, "vocdevkit") or root)))
    if not years:
        return None
    splits: dict[str, list[Sample]] = {}
    notes: Counter[str] = Counter()
    for year in years:
        own_split = None if year == root else SPLIT_ALIASES.get(year.name.lower())  # train/ may stand for a year
        for split, sample in _read_year(year, root, len(years) > 1, notes):
            splits.setdefault(own_split or split, []).append(sample)
    return from_samples(root.name, "detect", splits, notes)


def read_loose(root: Path) -> Dataset | None:
    """As LabelImg and Roboflow write it."""
    return sidecars.read(root, ".xml", lambda path: _parse(path).tag == "annotation", _boxes)
