"""From a frame to an answer. It needs only NumPy and Pillow. Exported packages carry it, so imports are relative."""

import os
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from PIL import Image

from ..data import decoding, resizing
from ..errors import UserError
from ..tasks import answers
from .shared_library import Library

Frame = str | os.PathLike[str] | Image.Image | np.ndarray
Network = Callable[[np.ndarray], list[np.ndarray]]  # to each output for one image, without a batch axis


def check_threshold(threshold: float) -> float:
    if not 0 <= threshold <= 1:
        raise UserError(f"The threshold is a score from 0 to 1, not {threshold}.")
    return threshold


class Predictor:
    """Call it with a path, a Pillow image, or an H×W or H×W×C array of 8 or 16 bits. Colours are in RGB order.

    A classifier answers with its `label`, `score` and `top5`, a detector with its `boxes` in the frame's own pixels,
    and any other model with its `outputs` by name. Threads may share one predictor.
    """

    def __init__(self, facts: dict[str, Any], network: Network, threshold: float = answers.THRESHOLD) -> None:
        """`facts` are from `description.describe`. `network` takes 1 × C × H × W floats."""
        self.facts, self.network, self.threshold = facts, network, check_threshold(threshold)
        self.class_names: list[str] = facts["class_names"]
        self.preprocess: Any = SimpleNamespace(**facts["preprocess"])
        self.channels = len(self.preprocess.mean)

    def __call__(self, frame: Frame, threshold: float | None = None) -> dict[str, Any]:
        samples = self._checked(frame) if isinstance(frame, np.ndarray) else self._read(frame)
        outputs = self._outputs(samples)
        if self.facts["task"] == "classify":
            return answers.labelled(answers.ranked(outputs[0][None])[0], self.class_names)
        if self.facts["task"] == "detect":
            threshold = self.threshold if threshold is None else check_threshold(threshold)
            size = samples.shape[0], samples.shape[1]
            rows = answers.peaks(outputs[0], threshold, one_label=self.facts["one_label_per_box"])
            scale = resizing.letterbox_scale(size, self.preprocess.size)
            return answers.boxed(answers.in_original(rows, scale, size), self.class_names)
        return {"outputs": {name: output.copy() for name, output in zip(self.facts["outputs"], outputs, strict=True)}}

    def _read(self, frame: object) -> np.ndarray:
        if isinstance(frame, str | os.PathLike):
            frame = Path(frame)
        if not isinstance(frame, Path | Image.Image):
            raise UserError(f"A frame is a path, a Pillow image or a NumPy array, not {type(frame).__name__}.")
        with decoding.named(frame):
            return self._checked(decoding.decode(frame, self.preprocess.stretch, self.channels))

    def _checked(self, array: np.ndarray) -> np.ndarray:
        """As H × W × C. Floats are refused, since nothing says whether they are raw, from 0 to 1 or normalised."""
        if array.dtype.char not in "BHh":
            raise UserError(
                f"A frame's pixels have 8 or 16 bits, and these are {array.dtype}. Convert them to uint8 or uint16."
            )
        samples = array[..., None] if array.ndim == 2 else array
        allowed = list(decoding.MODES) if self.channels in decoding.MODES else [self.channels]
        if samples.ndim != 3 or not samples.size or samples.shape[2] not in allowed:
            raise UserError(
                f"A frame is height × width × {' or '.join(map(str, allowed))} channels, not of shape {array.shape}."
            )
        return samples

    def _outputs(self, samples: np.ndarray) -> list[np.ndarray]:
        pixels = decoding.decode(samples, self.preprocess.stretch, self.channels)
        return self.network(resizing.to_input(pixels, self.preprocess))


class NativePredictor(Predictor):
    """Its library stretches and resizes too, to the same bytes as Pillow. `target` names the build in use."""

    def __init__(self, library: Library, threshold: float = answers.THRESHOLD) -> None:
        super().__init__(library.facts, library.run, threshold)
        self.library, self.target = library, library.target

    def _outputs(self, samples: np.ndarray) -> list[np.ndarray]:
        if samples.dtype not in (np.uint8, np.uint16):  # signed, or in the other byte order
            samples = decoding.decode(samples, self.preprocess.stretch, self.channels)
        return self.library.infer(samples)
