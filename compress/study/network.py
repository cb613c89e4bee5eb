"""The network that a command or a study starts from: a name with its options, or a model folder."""

from pathlib import Path

import torch
from pydantic import Field, PositiveInt
from torch import nn

from compress.card import Record, card_of, example_for, parse_size, preprocess_of, update_card
from compress.console import say
from compress.data.dataset import Dataset
from compress.errors import UserError
from compress.methods import narrow
from compress.methods.head import class_count, replace_head
from compress.models import MODELS, create
from compress.store.folder import load
from compress.tasks import check_task

DEFAULT_MODELS = {"classify": "mobilenet-v2", "detect": "tcpd"}


def is_folder(name: str) -> bool:
    return name not in MODELS and Path(name).is_dir()


class Network(Record):
    model: str | None = None  # by default, the one that suits the data
    classes: PositiveInt | None = None
    size: int | str | None = None
    pretrained: bool = False
    weights: str | None = None
    form: str | None = None
    width: float | None = Field(default=None, gt=0, le=1)  # a multiplier for every layer; the weights are new

    def _folder(self, path: Path, trust_code: bool) -> nn.Module:
        if given := [name for name in ("classes", "pretrained", "weights", "form") if getattr(self, name)]:
            raise UserError(f"{path} is a model folder, which knows its own {given[0]}. Drop --{given[0]}.")
        model = load(path, trust_code=trust_code)
        if self.size is not None:
            update_card(model, preprocess=preprocess_of(model).model_copy(update={"size": parse_size(self.size)}))
        return model

    def open(self, dataset: Dataset | None = None, *, seed: int = 0, trust_code: bool = False) -> nn.Module:
        """`dataset` supplies the classes and the size that were not given."""
        torch.manual_seed(seed)
        name = self.model or DEFAULT_MODELS[dataset.task if dataset else "classify"]
        if is_folder(name):
            model = self._folder(Path(name), trust_code)
        else:
            if dataset:
                check_task(MODELS[name].task if name in MODELS else "classify", dataset)
            classes = self.classes or (len(dataset.classes) if dataset else None)
            size = (dataset.size if dataset else None) if self.size is None else self.size
            model = create(name, classes, size, pretrained=self.pretrained, weights=self.weights, form=self.form)
        if self.width is None:
            return model
        if card_of(model).trained != "none":
            raise UserError(
                "--width starts from new weights. To narrow a trained model, use `compress swap --method l1`."
            )
        return narrow(model, example_for(model), self.width)


def name_classes(model: nn.Module, dataset: Dataset, *, retrain: bool) -> None:
    """Make the model's outputs stand for the dataset's classes. If they cannot, `retrain` allows a new output layer."""
    card = card_of(model)
    check_task(card.task, dataset)
    if card.class_names and (set(dataset.classes) <= set(card.class_names) or not retrain):
        return
    outputs = class_count(model, example_for(model))
    if card.class_names or outputs != len(dataset.classes):
        if not retrain:
            raise UserError(
                f"The model has {outputs} classes and {dataset.name} has {len(dataset.classes)}. Train it first."
            )
        say(f"{dataset.name} has other classes than the model: giving it a new output layer.")
        replace_head(model, example_for(model), len(dataset.classes))
    update_card(model, class_names=tuple(dataset.classes))
