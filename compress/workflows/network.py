"""The network that a command or a study starts from: a name with its options, or a model folder."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from pydantic import Field, PositiveInt
from torch import nn

from compress.card import IMITATE, Card, Record, Size, card_of, example_for, parse_size, preprocess_of, update_card
from compress.console import say
from compress.data.dataset import Dataset
from compress.data.names import tidy
from compress.deploy.opening import is_export, open_export
from compress.errors import UserError
from compress.measure.corpus import Corpus
from compress.methods import narrow
from compress.models import IMAGENET_CLASSES, MODELS, create, is_onnx, is_rebuildable, runs_user_code
from compress.models.channels import normalised
from compress.store.folder import load
from compress.tasks import TASKS, check_task
from compress.tasks.head import class_count, replace_head

SHOWN_CLASSES = 12


def is_folder(name: str) -> bool:
    return name not in MODELS and Path(name).is_dir()


def _is_users(name: str) -> bool:
    """Whether only the model itself can say what its task is."""
    return runs_user_code(name) or is_onnx(name) or is_folder(name) or is_export(Path(name))


class Network(Record):
    model: str | None = None  # by default, the one that suits the data
    classes: PositiveInt | None = None
    size: int | str | None = None
    pretrained: bool = False
    weights: str | None = None
    form: str | None = None
    width: float | None = Field(default=None, gt=0, le=1)  # a multiplier for every layer; the weights are new
    channels: PositiveInt | None = None
    mean: tuple[float, ...] | float | str | None = None
    std: tuple[float, ...] | float | str | None = None

    def _folder(self, path: Path, trust_code: bool) -> nn.Module:
        if given := [name for name in ("classes", "pretrained", "weights", "form") if getattr(self, name)]:
            raise UserError(f"{path} is a model folder, which knows its own {given[0]}. Drop --{given[0]}.")
        model = load(path, trust_code=trust_code)
        preprocess = preprocess_of(model)
        if self.channels not in (None, preprocess.channels):
            raise UserError(f"The model in {path} takes {preprocess.channels} channels. Drop --channels.")
        if self.size is not None:
            preprocess = preprocess.model_copy(update={"size": parse_size(self.size)})
        update_card(model, preprocess=normalised(preprocess, preprocess.channels, self.mean, self.std))
        return model

    def _create(self, name: str, dataset: Dataset | None) -> nn.Module:
        classes = self.classes
        size: int | str | Size | None = self.size
        if dataset:
            if dataset.classes and not _is_users(name):  # before any download
                check_task(MODELS[name].task if name in MODELS else "classify", dataset)
            classes = classes or len(dataset.classes) or None
            size = dataset.size if size is None and not is_onnx(name) else size
        options = self.model_dump(include={"pretrained", "weights", "form", "channels", "mean", "std"})
        return create(name, classes, size, **options)

    def _narrowed(self, model: nn.Module, width: float) -> nn.Module:
        if card_of(model).trained != "none":
            raise UserError(
                "--width starts from new weights. To narrow a trained model, use `compress swap --method l1`."
            )
        return narrow(model, example_for(model), width)

    def open(
        self, dataset: Dataset | None = None, *, seed: int = 0, trust_code: bool = False, exports: bool = False
    ) -> nn.Module:
        """`dataset` supplies the classes and the size that were not given. `seed` decides any new weights.

        `exports` is for work that only runs the model, and so can take an export.
        """
        name = self.model or TASKS[dataset.task if dataset else "classify"].default_model
        if name not in MODELS and is_export(Path(name)):
            if not exports:
                raise UserError(f"{name} is an export, which only eval, bench and predict take. Give the model itself.")
            if given := self.model_dump(exclude={"model"}, exclude_defaults=True):
                raise UserError(f"{name} is an export, which cannot be changed. Drop --{min(given)}.")
            return open_export(Path(name), trust_code)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            model = self._folder(Path(name), trust_code) if is_folder(name) else self._create(name, dataset)
            return model if self.width is None else self._narrowed(model, self.width)

    def corpus(self, data: str, *, trust_code: bool = False) -> Corpus:
        """Labels that cannot be read are no obstacle to a model that has no use for them."""
        try:
            return Corpus(data)
        except UserError:
            if (
                self.model
                and _is_users(self.model)
                and card_of(self.open(trust_code=trust_code, exports=True)).task == IMITATE
            ):
                return Corpus(data, use_labels=False)
            raise


def _imagenet_order(classes: Iterable[str]) -> Sequence[str] | None:
    """These classes in the order of a pretrained output layer, if they are ImageNet's: by synset, name or number."""
    from timm.data import ImageNetInfo
    from torchvision.models import MobileNet_V2_Weights

    numbers = [str(number) for number in range(IMAGENET_CLASSES)]
    namings = (ImageNetInfo().label_names(), MobileNet_V2_Weights.DEFAULT.meta["categories"], numbers)
    return next((names for names in namings if set(names) == set(classes)), None)


def _assumed_order(card: Card, outputs: int, dataset: Dataset) -> Sequence[str] | None:
    """What the outputs of a model with no class names stand for. None if it cannot be the dataset's classes."""
    if card.class_names or outputs != len(dataset.classes):
        return None
    if outputs == IMAGENET_CLASSES and card.trained == "all" and card.source and card.source.pretrained:
        return _imagenet_order(dataset.classes)
    if card.trained == "all":
        shown = ", ".join(dataset.classes[:SHOWN_CLASSES]) + (", ..." if outputs > SHOWN_CLASSES else "")
        say(f"The weights carry no class names, so the outputs are taken to be in this order: {shown}.")
    return dataset.classes


def name_classes(model: nn.Module, dataset: Dataset, *, retrain: bool, seed: int = 0) -> None:
    """Make the model's outputs stand for the dataset's classes. If they cannot, `retrain` allows a new output layer."""
    card = card_of(model)
    if card.task == IMITATE or not dataset.classes:
        return
    check_task(card.task, dataset)
    if card.class_names and (set(dataset.classes) <= set(map(tidy, card.class_names)) or not retrain):
        return
    outputs = class_count(model, example_for(model))
    names = _assumed_order(card, outputs, dataset)
    if names is None and not retrain:
        theirs = "other ones" if outputs == len(dataset.classes) else len(dataset.classes)
        raise UserError(f"The model has {outputs} classes and {dataset.name} has {theirs}. Train it first.")
    if names is None:
        say(f"{dataset.name} has other classes than the model: giving it a new output layer.")
        replace_head(model, example_for(model), len(dataset.classes), seed)
    update_card(model, class_names=tuple(names or dataset.classes))


def prepare_to_train(model: nn.Module, corpus: Corpus, seed: int = 0) -> None:
    """Give the model the data's classes or, where labels are missing or of no use, make it the one to imitate."""
    if not corpus.imitates(model):
        name_classes(model, corpus.dataset, retrain=True, seed=seed)
        return
    card = card_of(model)
    if corpus.imitate(model) is not model or card.trained == "all":
        return
    if is_rebuildable(card):
        raise UserError(
            f"Found no labelled images in {corpus.dataset.name}, and {card.title} is not trained, so there is nothing "
            "to learn from. Start from trained weights, or use class folders or boxes."
        )
    say("The model's weights look random, and are imitated as they are. To load trained ones, pass --weights.")
    update_card(model, trained="all")
