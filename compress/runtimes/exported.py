"""An export in the place of a model, so that the very file that ships is scored and timed."""

import hashlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from compress.card import example_for
from compress.errors import UserError
from compress.graph.counts import Counts, count
from compress.runtimes.artefact import Artefact


def digest(file: Path) -> bytes:
    return hashlib.sha256(file.read_bytes()).digest()


class ExportedModel(nn.Module):
    """It has no layers to see, and runs only on its own runtime, at its own precision."""

    agreement = None  # with fp32, which it no longer holds

    def __init__(self, runtime: str, artefact: Artefact, files: list[Path], counts: Counts, has_boxes: bool) -> None:
        """With `has_boxes`, its last output is a decoding of the first, and is left out."""
        super().__init__()
        self.runtime, self.artefact, self.counts, self.has_boxes = runtime, artefact, counts, has_boxes
        self.engine = artefact.load()
        self.precision = self.engine.precision
        self.register_buffer("digests", torch.tensor([list(digest(file)) for file in files]))  # for its fingerprint

    def __deepcopy__(self, memo: dict[int, object]) -> "ExportedModel":
        return self

    def check(self, runtime: str | None, precision: str) -> None:
        if runtime not in (None, self.runtime) or precision != self.precision:
            raise UserError(f"This export runs only on {self.runtime} in {self.precision}. Drop the other choice.")

    def forward(self, images: Tensor) -> Tensor | tuple[Tensor, ...]:
        size, array = self.artefact.shape[0], images.float().contiguous().numpy(force=True)
        batches = (array.take(range(start, start + size), axis=0, mode="wrap") for start in range(0, len(array), size))
        outputs = [
            np.concatenate(list(map(np.atleast_1d, parts)))
            for parts in zip(*map(self.engine.run, batches), strict=True)
        ]
        if len(array) % size:
            outputs = [output[: len(array)] for output in outputs]
        first, *others = map(torch.from_numpy, outputs)
        return (first, *others) if others and not self.has_boxes else first


def counts_of(model: nn.Module) -> Counts:
    return model.counts if isinstance(model, ExportedModel) else count(model, example_for(model))
