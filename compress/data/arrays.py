"""Images held as arrays: an .npz with x_train, y_train, x_test and y_test, and optionally x_val and y_val."""

import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from compress.data.dataset import SPLITS, Dataset, Sample
from compress.data.decoding import MODES
from compress.data.names import class_name, in_order
from compress.data.stretching import gaps_filled
from compress.errors import UserError, first_line

MIN_SIDE = 16  # smaller images are enlarged, or a network's strides would leave its later layers no map to work on


def _channels_last(x: np.ndarray, origin: str) -> np.ndarray:
    """N × H × W for one channel, and otherwise N × H × W × C."""
    if x.ndim not in (3, 4) or x.dtype.kind not in "buif" or not x.size:
        raise UserError(f"{origin} has shape {x.shape} and type {x.dtype}. Store N×H×W, N×H×W×C or N×C×H×W numbers.")
    if x.dtype.kind == "f" and not (usable := np.isfinite(x).reshape(len(x), -1).any(axis=1)).all():
        raise UserError(f"{origin}[{usable.argmin()}] has no pixel that is a finite number. Remove it.")
    if x.ndim == 4 and x.shape[3] not in MODES:
        if x.shape[1] == x.shape[3] and x.shape[1] not in MODES:
            raise UserError(f"{origin} has shape {x.shape}, in which the channels could come first or last.")
        if x.shape[1] in (1, 3) or x.shape[1] < x.shape[3]:
            x = x.transpose(0, 2, 3, 1)
    return x[..., 0] if x.ndim == 4 and x.shape[3] == 1 else x


def _are_measurements(parts: Sequence[np.ndarray], origin: str) -> bool:
    """Whether the splits hold values that bytes could not, such as temperatures. Each image is then stretched."""
    if any(x.dtype == np.uint16 and x.ndim == 3 for x in parts):
        return True
    finite = [x[np.isfinite(x)] if x.dtype.kind == "f" else x for x in parts]
    low, high = min(x.min() for x in finite), max(x.max() for x in finite)
    if low < 0 and parts[0].ndim == 4 and parts[0].shape[3] == 3:
        raise UserError(f"{origin} runs from {low:g} to {high:g}. Store colours before they are normalised.")
    rounding_flattens = 1 < high < 128 and any(x.dtype.kind == "f" and np.any(x != np.rint(x)) for x in finite)
    return bool(low < 0 or high > 255 or rounding_flattens)


def _as_bytes(x: np.ndarray) -> np.ndarray:
    """From levels of 0 to 1, or of 0 to 255."""
    if x.dtype == np.uint8:
        return x
    for index in np.flatnonzero(~np.isfinite(x).reshape(len(x), -1).all(axis=1)):
        x[index] = gaps_filled(x[index])
    return np.rint(x * 255.0 if x.max() <= 1 else x).astype(np.uint8)


def _as_labels(y: np.ndarray, count: int, origin: str) -> np.ndarray:
    if y.dtype.kind == "f" and not np.isfinite(y).all():
        raise UserError(f"{origin} holds NaN or infinity. Store whole numbers or names.")
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    elif y.ndim == 2 and y.size and y.dtype.kind in "biuf":
        if y.max() > 1 or np.any(np.sum(y == y.max(axis=1, keepdims=True), axis=1) > 1):
            raise UserError(f"{origin} has rows that are not one-hot. Store one label for each image.")
        y = y.argmax(axis=1)
    if y.shape != (count,):
        raise UserError(f"{origin} has shape {y.shape}, but there are {count} images. Store one label for each.")
    if y.dtype.kind == "f" and not np.all(y == np.rint(y)):
        raise UserError(f"{origin} holds fractions. Store whole numbers or names.")
    if y.dtype.kind == "S":
        return np.strings.decode(y, "utf-8", "surrogateescape")
    return y.astype(np.int64 if y.dtype.kind in "biuf" else str)


def from_arrays(
    name: str, arrays: Mapping[str, tuple[np.ndarray, np.ndarray]], names: Sequence[str] | None = None
) -> Dataset:
    """`arrays` holds each split's images and labels. With `names`, the labels are indices into it."""
    images = {split: _channels_last(x, f"{name}: x_{split}") for split, (x, _) in arrays.items()}
    measured = _are_measurements(list(images.values()), name)
    splits = {}
    for split, (_, y) in arrays.items():
        x, origin = images[split], f"{name}: y_{split}"
        values = _as_labels(y, len(x), origin).tolist()
        labels = {value: names[value] if names else class_name(str(value), origin) for value in set(values)}
        pairs = zip(x if measured else _as_bytes(x), values, strict=True)
        splits[split] = [Sample(f"{split}/{index}", image, labels[value]) for index, (image, value) in enumerate(pairs)]
    classes = list(names or in_order(sample.label for samples in splits.values() for sample in samples))
    return Dataset(name, "classify", classes, splits, size=(max(MIN_SIDE, x.shape[1]), max(MIN_SIDE, x.shape[2])))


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
