"""Images held as arrays: an .npz with x_train, y_train, x_test and y_test, and optionally x_val and y_val."""

import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from compress.data.dataset import SPLITS, Dataset, Sample
from compress.errors import UserError, first_line

MIN_SIDE = 16  # smaller images are enlarged, or a network's strides would leave its later layers no map to work on


def _as_images(x: np.ndarray, origin: str) -> np.ndarray:
    """N × H × W, or N × H × W × C, in a type that Pillow reads."""
    if x.ndim == 4 and x.shape[1] in (1, 3) and x.shape[3] not in (1, 3, 4):
        x = x.transpose(0, 2, 3, 1)
    if x.ndim == 4 and x.shape[3] == 1:
        x = x[..., 0]
    if not (x.ndim == 3 or (x.ndim == 4 and x.shape[3] in (3, 4))) or x.dtype.kind not in "buif" or not x.size:
        raise UserError(f"{origin} has shape {x.shape} and type {x.dtype}. Store N×H×W, N×H×W×C or N×C×H×W numbers.")
    if x.dtype == np.uint8 or (x.dtype == np.uint16 and x.ndim == 3):
        return x
    if not 0 <= x.min() <= x.max() <= 255:
        raise UserError(f"{origin} runs from {x.min():g} to {x.max():g}. Store pixels from 0 to 255, or from 0 to 1.")
    return np.rint(x * 255.0 if x.max() <= 1 else x).astype(np.uint8)


def _as_labels(y: np.ndarray, count: int, origin: str) -> np.ndarray:
    if y.ndim == 2:
        y = y[:, 0] if y.shape[1] == 1 else y.argmax(axis=1)  # a column, or one-hot rows
    if y.shape != (count,):
        raise UserError(f"{origin} has shape {y.shape}, but there are {count} images. Store one label for each.")
    if y.dtype.kind == "f" and not np.all(y == np.rint(y)):
        raise UserError(f"{origin} holds fractions or NaN. Store whole numbers or names.")
    return y.astype(np.int64 if y.dtype.kind in "biuf" else str)


def from_arrays(
    name: str, arrays: Mapping[str, tuple[np.ndarray, np.ndarray]], names: Sequence[str] | None = None
) -> Dataset:
    """`arrays` holds each split's images and labels. With `names`, the labels are indices into it."""
    splits, values = {}, set()
    for split, (x, y) in arrays.items():
        images = _as_images(x, f"{name}: x_{split}")
        labels = _as_labels(y, len(images), f"{name}: y_{split}").tolist()
        values |= set(labels)
        splits[split] = [
            Sample(f"{split}/{index}", image, names[label] if names else str(label))
            for index, (image, label) in enumerate(zip(images, labels, strict=True))
        ]
    size = (max(MIN_SIDE, images.shape[1]), max(MIN_SIDE, images.shape[2]))
    return Dataset(name, "classify", list(names or map(str, sorted(values))), splits, size=size)


def read(path: Path) -> Dataset | None:
    if path.suffix.lower() != ".npz":
        return None
    try:
        with np.load(path) as file:
            found, present = list(file), [split for split in SPLITS if f"x_{split}" in file]
            complete = "train" in present and all(f"y_{split}" in file for split in present)
            arrays = {split: (file[f"x_{split}"], file[f"y_{split}"]) for split in present if complete}
    except (ValueError, EOFError, TypeError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{path} is not a readable .npz: {first_line(error)}. Save it with numpy.savez.") from error
    if not arrays:
        raise UserError(f"{path} holds {', '.join(found) or 'nothing'}. It needs x_train, y_train, x_test and y_test.")
    return from_arrays(path.stem, arrays)
