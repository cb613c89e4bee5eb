"""A dataset in use: each split is decoded once, however many models train on it or are scored on it."""

import hashlib
import math
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from compress.card import card_of, preprocess_of
from compress.console import say
from compress.data import open_dataset
from compress.data.pixels import Pixels
from compress.graph.layout import layout_for
from compress.tasks import task_for
from compress.tasks.base import Scores, Task

CALIBRATION_PIXELS = 1 << 23


class Corpus:
    def __init__(self, data: str | Path) -> None:
        self.dataset = open_dataset(data)
        self._tasks: dict[object, Task] = {}
        say(self.dataset.summary())

    def task(self, model: nn.Module, split: str | None = None) -> Task:
        """By default the held-out split."""
        split, card = split or self.dataset.held_out, card_of(model)
        key = split, card.task, card.preprocess, card.class_names
        if key not in self._tasks:
            self._tasks[key] = task_for(model, self.dataset, self.dataset.split(split))
        return self._tasks[key]

    def validation(self, model: nn.Module) -> Task | None:
        """A handful of images may leave the split without any, or without a box."""
        usable = any(
            sample.label or not all(box.ignore for box in sample.boxes) for sample in self.dataset.splits["val"]
        )
        return self.task(model, "val") if usable else None

    def score(self, model: nn.Module, split: str | None = None) -> Scores:
        task = self.task(model, split)
        return task.score(task.predict(model))

    def calibration(self, model: nn.Module, most: int = 1024) -> Tensor:
        """The same training images each time, as the network sees them: as many as a fixed budget of pixels allows."""
        samples, preprocess = self.dataset.split("train"), preprocess_of(model)
        count = min(most, max(16, CALIBRATION_PIXELS // math.prod(preprocess.size)))
        chosen = np.random.default_rng(0).permutation(len(samples))[:count]
        pixels = Pixels.decode([samples[index].image for index in chosen], preprocess)
        images = pixels.inputs(torch.arange(len(pixels)))
        return images.contiguous(memory_format=layout_for(model, images[:2]))

    def quantisation_images(self, model: nn.Module) -> Tensor:
        """Ranges settle on fewer images than a regression needs."""
        return self.calibration(model, 128)

    @cached_property
    def fingerprint(self) -> str:
        """Changes when an image is added, removed, moved to another split, relabelled or saved at another length."""
        digest = hashlib.sha256()
        for split, samples in self.dataset.splits.items():
            for sample in samples:
                image = sample.image
                content = image.tobytes() if isinstance(image, np.ndarray) else b"%d" % image.stat().st_size
                digest.update(ascii((split, sample.key, sample.label, sample.boxes)).encode() + content)
        return digest.hexdigest()[:16]
