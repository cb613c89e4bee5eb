"""Mini-ImageNet: an images/ folder beside CSV files with `filename` and `label` columns."""

import csv
import io
from pathlib import Path

from compress.data.dataset import Dataset, Sample
from compress.data.names import SPLIT_ALIASES, class_name, in_order
from compress.errors import UserError
from compress.files import read_text


def _samples(table: Path, root: Path) -> list[Sample]:
    reader = csv.reader(io.StringIO(read_text(table)), skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()]
    except csv.Error as error:
        raise UserError(f"{table}, line {reader.line_num}: {error}.") from error
    header = [cell.lower() for cell in rows[0][1]] if rows else []
    if header.count("filename") != 1 or header.count("label") != 1:
        raise UserError(f"{table} must start with the comma-separated header filename,label.")
    samples = []
    for line, row in rows[1:]:
        cells = dict(zip(header, row, strict=False))
        image = root / "images" / cells.get("filename", "")
        if not image.is_file() or not cells.get("label") or any(row[len(header) :]):
            raise UserError(f"{table}, line {line}: expected a file in images/ and its label, not '{','.join(row)}'.")
        samples.append(Sample(f"images/{cells['filename']}", image, class_name(cells["label"], table)))
    return samples


def read(root: Path) -> Dataset | None:
    if not (root / "images").is_dir():
        return None
    tables = [path for path in root.iterdir() if path.suffix.lower() == ".csv" and path.stem.lower() in SPLIT_ALIASES]
    if not tables:
        return None
    splits = {SPLIT_ALIASES[table.stem.lower()]: _samples(table, root) for table in sorted(tables)}
    labels = [{sample.label for sample in samples} for samples in splits.values()]
    classes = in_order(set[str]().union(*labels))
    if sum(map(len, labels)) == len(classes):
        # The published CSVs are few-shot splits, with other classes in each. A classifier needs them pooled.
        splits = {"train": [sample for samples in splits.values() for sample in samples]}
    return Dataset(root.name, "classify", classes, splits)
