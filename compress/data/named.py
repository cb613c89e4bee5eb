"""Datasets by name. Downloads go to the user's cache folder."""

import contextlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from compress.data import voc
from compress.data.arrays import from_arrays
from compress.data.dataset import Dataset, Sample
from compress.errors import UserError, first_line


def _home() -> Path:
    return platformdirs.user_cache_path("compress") / "datasets"


def _download(loader: str, **options: Any) -> Any:
    """torchvision's dataset `loader`, fetched if it is not there yet."""
    from torchvision import datasets

    build: Callable[..., Any] = getattr(datasets, loader)
    with contextlib.suppress(RuntimeError):  # asking for a download would unpack VOC's archives again each time
        return build(_home(), **options)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            return build(_home(), download=True, **options)
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"Could not download {loader}: {first_line(error)}. Check the connection, or unpack it in {_home()}."
        ) from error


def digits() -> Dataset:
    from sklearn.datasets import load_digits

    source = load_digits()
    dataset = from_arrays("digits", {"train": (source.images / 16, source.target)})
    dataset.mirror = False
    return dataset


def cifar(classes: int) -> Dataset:
    parts = {split: _download(f"CIFAR{classes}", train=split == "train") for split in ("train", "test")}
    arrays = {split: (part.data, np.array(part.targets)) for split, part in parts.items()}
    return from_arrays(f"cifar{classes}", arrays, parts["train"].classes)


def food101() -> Dataset:
    splits = {}
    for split in ("train", "test"):
        part = _download("Food101", split=split)
        files = part._image_files  # the loader has no public way to list them without decoding each
        splits[split] = [Sample(f"{path.parent.name}/{path.name}", path, path.parent.name) for path in files]
    return Dataset("food101", "classify", part.classes, splits)


def pascal_voc() -> Dataset:
    for year, image_set in (("2007", "trainval"), ("2012", "trainval"), ("2007", "test")):
        _download("VOCDetection", year=year, image_set=image_set)
    dataset = voc.read(_home() / "VOCdevkit")
    assert dataset is not None
    dataset.name = "voc"
    return dataset
