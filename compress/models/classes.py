"""How many classes a model's outputs tell apart."""

import contextlib
import copy
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from compress.card import IMITATE, Card
from compress.errors import UserError
from compress.models.probe import run_once
from compress.outputs import leaves

BOX_CHANNELS = {"classify": 0, "detect": 4}
LARGEST_PROBE = 1 << 22  # values in an input; on larger ones, a model is tried without its activations


def classes_in(outputs: object, task: str) -> int | None:
    """None unless the outputs are laid out as the task's. One logit tells two classes apart."""
    boxes = BOX_CHANNELS.get(task)
    tensors = leaves(outputs)
    if boxes is None or len(tensors) != 1 or tensors[0].ndim != (4 if boxes else 2):
        return None
    return tensors[0].shape[1] - boxes if boxes else max(2, tensors[0].shape[1])


def _outputs(model: nn.Module, shape: tuple[int, ...]) -> object:
    if math.prod(shape) > LARGEST_PROBE:
        with contextlib.suppress(Exception):  # a model that reads values has to run for real
            return run_once(copy.deepcopy(model).to("meta"), torch.empty(shape, device="meta"))
    return run_once(model, torch.zeros(shape))


class _Sigmoids(TorchFunctionMode):
    """Keeps what each sigmoid gives out."""

    def __init__(self) -> None:
        super().__init__()
        self.results: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "").rstrip("_") in ("sigmoid", "special_expit"):
            self.results.append(result)
        return result

    def gave(self, output: Tensor) -> bool:
        """It, or a tensor that it is a view of."""
        return any(result.untyped_storage() is output.untyped_storage() for result in self.results)


def with_task(card: Card, model: nn.Module, shape: Sequence[int] | None = None) -> Card:
    """`card`, unless it takes for a classifier a model that returns no logits for an image of `shape`.

    Such a model may look for things anywhere in an image, so it gets all of it and not a crop from the centre.
    """
    preprocess = card.preprocess
    if shape is None and preprocess:
        shape = preprocess.channels, *preprocess.size
    if card.task != "classify" or not shape:
        return card
    try:
        with _Sigmoids() as sigmoids:
            outputs = _outputs(model, (1, *shape))
    except UserError:  # a model that does not run at its size is refused by whatever has to run it
        return card
    is_lone_logit = [tensor.ndim < 2 for tensor in leaves(outputs)] == [True]
    is_probability = [tensor.numel() == 1 and sigmoids.gave(tensor) for tensor in leaves(outputs)] == [True]
    if is_probability:  # read as a logit, it would always mean the second class
        return card.model_copy(update={"task": IMITATE})
    if is_lone_logit or classes_in(outputs, card.task):
        return card
    if preprocess and preprocess.fit == "crop":
        preprocess = preprocess.model_copy(update={"fit": "letterbox", "crop": 1.0})
    return card.model_copy(update={"task": IMITATE, "preprocess": preprocess})


def check_class_names(model: nn.Module, card: Card, origin: Path | str) -> None:
    if not (card.class_names and card.preprocess):
        return
    try:
        outputs = _outputs(model, (1, card.preprocess.channels, *card.preprocess.size))
    except UserError:  # a model that does not run at its size is refused by whatever has to run it
        return
    count = classes_in(outputs, card.task)
    if count not in (None, len(card.class_names)):
        raise UserError(f"{origin}: class_names has {len(card.class_names)} names, and the model has {count} classes.")
