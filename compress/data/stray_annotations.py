"""Signs that a folder's images are annotated in a layout that is not read, so that its subfolders are no classes."""

import csv
import io
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from compress.data.dataset import Sample
from compress.data.images import find_files, subfolders
from compress.data.names import canonical
from compress.data.sidecars import MASK_FOLDERS

TEXT_SUFFIXES = {".xml", ".json", ".jsonl", ".ndjson", ".geojson", ".odgt", ".manifest", ".csv", ".tsv", ".txt"}
SIDECAR_SUFFIXES = {*TEXT_SUFFIXES, ".mat", ".pts"}
IMAGE_FOLDERS = {"image", "images", "img", "imgs", "jpegimages"}
LABEL_FOLDERS = {*MASK_FOLDERS, "label", "labels", "ann", "anns", "annotation", "annotations"}
LABEL_COLUMNS = {"label", "labels", "class", "class_name", "class_id", "category", "target"}
MASK_ENDING = re.compile(r"[_.-](mask|gt|seg|segmentation|label|pixels0)$", re.IGNORECASE)
SCANNED_BYTES = 64 << 20
_FIELD = rb"(bbox|bndbox|box2d|gtboxes|x_?min|xtl|segmentation|keypoints|regions|rectanglelabels|coordinates)"
_GEOMETRY = (
    rb'"%s"\s*:' % _FIELD,  # a key in JSON
    rb"<%s>|<(box|polygon)\s" % _FIELD,  # an element in XML
    rb"""\A[^\n]*[,;\t]"?(x_?min|x1|xtl|bbox\w*|region_shape_attributes)"?([,;\t]|\r?\n)""",  # a table's column
    rb"\.(jpe?g|png|bmp|tiff?)([\s,;]+-?[0-9.]+){4}",  # an image's name, and then at least four numbers
)
GEOMETRY = [re.compile(pattern, re.IGNORECASE) for pattern in _GEOMETRY]


def _masks(images: Sequence[Path], root: Path) -> Iterator[Path]:
    """masks/ or labels/ beside images/, or a_mask.png beside a.png. On its own, "mask" is a fair name for a class."""
    folders = {above for folder in {image.parent for image in images} for above in (folder, *folder.parents)}
    for folder in sorted(folders):
        if folder.name.lower() in IMAGE_FOLDERS and root in folder.parents:
            yield from (sibling for sibling in subfolders(folder.parent) if sibling.name.lower() in LABEL_FOLDERS)
    stems = {(image.parent, image.stem) for image in images}
    for image in images:
        if MASK_ENDING.search(image.stem) and (image.parent, MASK_ENDING.sub("", image.stem)) in stems:
            yield image


def _contradicts_folders(table: str, samples: Sequence[Sample]) -> bool:
    """Whether a CSV file gives several labels to the images of one folder, which then only stores them."""
    uses = Counter(Path(sample.key).stem for sample in samples)
    folder_of = {Path(sample.key).stem: sample.label for sample in samples if uses[Path(sample.key).stem] == 1}
    try:
        header, *rows = csv.reader(io.StringIO(table), skipinitialspace=True)
    except (csv.Error, ValueError):
        return False
    column = next((index for index, title in enumerate(header) if title.strip().lower() in LABEL_COLUMNS), None)
    labels = defaultdict(set)
    for row in rows:
        stems = (Path(cell).stem for cell in row if not cell.isdigit())  # a number may be a label or a row's index
        if column is not None and column < len(row) and (stem := next(filter(folder_of.get, stems), None)):
            labels[folder_of[stem]].add(row[column])
    return any(len(found) > 1 for found in labels.values())


def _describes_images(file: Path, samples: Sequence[Sample]) -> bool:
    with file.open("rb") as stream:
        content = stream.read(SCANNED_BYTES)
    if any(pattern.search(content) for pattern in GEOMETRY):
        return True
    return file.suffix.lower() == ".csv" and _contradicts_folders(content.decode("utf-8-sig", "replace"), samples)


def stray_annotations(root: Path, images: Sequence[Path], samples: Sequence[Sample]) -> Iterator[Path]:
    """`samples` are the images as class folders would label them."""
    files = find_files(root, SIDECAR_SUFFIXES)
    names = {canonical(name) for image in images for name in (image.stem, image.name)}
    yield from (file for file in files if canonical(file.stem) in names)
    yield from _masks(images, root)
    yield from (file for file in files if file.suffix.lower() in TEXT_SUFFIXES and _describes_images(file, samples))
