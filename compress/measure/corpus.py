"""A dataset in use: each split is decoded once, however many models train on it or are scored on it."""

import hashlib
import math
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from compress.card import IMITATE, Preprocess, TaskName, card_of, example_for, preprocess_of
from compress.console import say
from compress.data import NoLabels, open_dataset
from compress.data.dataset import Sample
from compress.data.pixels import Pixels
from compress.graph.layout import layout_for
from compress.models.probe import run_once
from compress.tasks import task_for
from compress.tasks.agreement import shapes_of
from compress.tasks.base import Scores, Task
from compress.tasks.imitate import SCALE_IMAGES, Imitate

CALIBRATION_PIXELS = 1 << 23
FEWEST_CALIBRATION, MOST_CALIBRATION = 16, 1024  # images


def _content_digest(sample: Sample) -> bytes:
    if isinstance(sample.image, np.ndarray):
        return hashlib.sha256(repr(sample.image.shape).encode() + sample.image.tobytes()).digest()
    with sample.image.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _boxes_as_text(sample: Sample) -> str:
    """Training records hold a digest of this, so its spelling is part of their format."""
    boxes = [f"Box(label={box.label!a}, corners={box.corners!a}, ignore={box.ignore!a})" for box in sample.boxes]
    return f"({boxes[0]},)" if len(boxes) == 1 else f"({', '.join(boxes)})"


class Corpus:
    """Where labels are missing or of no use, a model is scored by its agreement with `original`."""

    def __init__(self, data: str | Path, *, use_labels: bool = True) -> None:
        try:
            self.dataset = open_dataset(data, need_labels=use_labels)
        except NoLabels:
            self.dataset, use_labels = open_dataset(data, need_labels=False), False
        if not use_labels:
            self.dataset.classes = []
        self.original: nn.Module | None = None
        self._tasks: dict[tuple[str, str, Preprocess | None, object], Task] = {}
        self._calibration: dict[Preprocess, Pixels] = {}
        say(self.dataset.summary())

    def imitates(self, model: nn.Module) -> bool:
        return IMITATE in (self.task_name, card_of(model).task)

    def imitate(self, model: nn.Module) -> nn.Module:
        """The original, which is the first model to be given here."""
        if self.original is None:
            self.original = model
            if self.dataset.classes and card_of(model).task == IMITATE:
                say("The model is neither a classifier nor TCPD, so the labels are ignored.")
            say("Scores are agreement with the original, which scores 100.")
        return self.original

    @property
    def task_name(self) -> TaskName:
        """What models are trained and scored by."""
        return self.dataset.task if self.original is None and self.dataset.classes else IMITATE

    def can_score(self, model: nn.Module) -> bool:
        if card_of(model).trained != "all":
            return False
        if not self.imitates(model):
            return True
        if self.original is None and self._tasks:  # other models are being scored on the labels
            return False
        own, wanted = (shapes_of(run_once(each, example_for(each))) for each in (model, self.imitate(model)))
        return own == wanted

    def _decode(self, model: nn.Module, samples: list[Sample]) -> Task:
        if not self.imitates(model):
            return task_for(model, self.dataset, samples)
        original = self.imitate(model)
        typical = self.calibration(original, SCALE_IMAGES)
        return Imitate(samples, preprocess_of(model), self.dataset.mirror, original, typical)

    def task(self, model: nn.Module, split: str | None = None) -> Task:
        """By default the held-out split."""
        split, card = split or self.dataset.held_out, card_of(model)
        key = split, card.task, card.preprocess, card.class_names
        if key not in self._tasks:
            self._tasks[key] = self._decode(model, self.dataset.split(split))
        return self._tasks[key]

    def validation(self, model: nn.Module) -> Task | None:
        """A handful of images may leave the split without any, or without a box."""
        samples = self.dataset.splits["val"]
        labelled = any(sample.label or not all(box.ignore for box in sample.boxes) for sample in samples)
        return self.task(model, "val") if labelled or (samples and self.imitates(model)) else None

    def score(self, model: nn.Module, split: str | None = None) -> Scores:
        task = self.task(model, split)
        return task.score(task.predict(model))

    def _calibration_pixels(self, preprocess: Preprocess) -> tuple[Pixels, Tensor]:
        """Decoded images, and the places among them of those that calibrate."""
        samples = self.dataset.split("train")
        count = np.clip(CALIBRATION_PIXELS // math.prod(preprocess.size), FEWEST_CALIBRATION, MOST_CALIBRATION)
        chosen = np.random.default_rng(0).permutation(len(samples))[:count]
        for (split, _, decoded_for, _), task in self._tasks.items():
            if (split, decoded_for) == ("train", preprocess):
                return task.pixels, torch.from_numpy(chosen)
        if preprocess not in self._calibration:
            self._calibration[preprocess] = Pixels.decode([samples[index].image for index in chosen], preprocess)
        return self._calibration[preprocess], torch.arange(len(chosen))

    def calibration(self, model: nn.Module, most: int = MOST_CALIBRATION) -> Tensor:
        """The same training images each time, as the network sees them: as many as a fixed budget of pixels allows."""
        pixels, places = self._calibration_pixels(preprocess_of(model))
        images = pixels.inputs(places[:most])
        return images.contiguous(memory_format=layout_for(model, images[:2]))

    def quantisation_images(self, model: nn.Module) -> Tensor:
        """Ranges settle on fewer images than a regression needs."""
        return self.calibration(model, 128)

    @cached_property
    def listing(self) -> str:
        """Changes when an image is added, removed, moved to another split, relabelled or saved at another length."""
        digest = hashlib.sha256()
        for split, samples in self.dataset.splits.items():
            for sample in samples:
                image = sample.image
                digest.update(f"({split!a}, {sample.key!a}, {sample.label!a}, {_boxes_as_text(sample)})".encode())
                digest.update(image.tobytes() if isinstance(image, np.ndarray) else b"%d" % image.stat().st_size)
        return digest.hexdigest()[:16]

    @cached_property
    def fingerprint(self) -> str:
        """Changes with the listing, and with any byte of any image."""
        digest = hashlib.sha256(self.listing.encode())
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            for samples in self.dataset.splits.values():
                digest.update(b"".join(pool.map(_content_digest, samples)))
        return digest.hexdigest()[:16]
