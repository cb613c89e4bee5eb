"""Networks by name."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torch import nn

from compress.card import (
    DEFAULT_SIZE,
    MAX_CLASSES,
    Card,
    Preprocess,
    Size,
    Source,
    TaskName,
    Trained,
    card_of,
    parse_size,
    preprocess_of,
    set_card,
    update_card,
)
from compress.console import say
from compress.errors import UserError, check_choice, suggestion
from compress.files import validate
from compress.models import mobilenet, tcpd, zoos
from compress.models.channels import Values, adapt_stem, infer_channels, normalised, stated_channels
from compress.models.classes import check_class_names, with_task
from compress.models.user_code import from_file, how_trained, runs_user_code
from compress.models.weights import load_weights
from compress.models.zoos import IMAGENET_CLASSES

__all__ = ["IMAGENET_CLASSES", "MODELS", "create", "is_onnx", "is_rebuildable", "rebuild", "runs_user_code"]

SMALL_IMAGE = 64  # at this size or less, a network that has a CIFAR form defaults to it


@dataclass(frozen=True)
class Family:
    build: Callable[[int | None, Size | None, str, bool], tuple[nn.Module, Preprocess]]
    task: TaskName
    forms: tuple[str, ...]


MODELS = {
    "mobilenet-v1": Family(mobilenet.v1, "classify", ("imagenet", "cifar")),
    "mobilenet-v2": Family(mobilenet.v2, "classify", ("imagenet", "cifar")),
    "tcpd": Family(partial(tcpd.build, "shufflenet_v2_x1_0", (116, 232)), "detect", tcpd.FORMS),
    "tcpd-compressed": Family(partial(tcpd.build, "shufflenet_v2_x0_5", (48, 96)), "detect", tcpd.FORMS),
}


def is_onnx(name: str) -> bool:
    return name.lower().endswith(".onnx")


def is_rebuildable(card: Card) -> bool:
    """Whether the unedited network can be built from its name alone, without any file."""
    if card.source is None or card.preprocess is None:
        return False
    return not (runs_user_code(card.source.name) or is_onnx(card.source.name))


def _build(source: Source, size: Size | None, channels: int, pretrained: bool) -> tuple[nn.Module, Preprocess]:
    """A network of the product's own or of a zoo."""
    family, (zoo, _, member) = MODELS.get(source.name), source.name.partition(":")
    if family:
        form = check_choice("form", source.form or family.forms[0], family.forms)
        model, preprocess = family.build(source.classes, size, form, pretrained)
    elif zoo == "timm":
        return zoos.from_timm(member, source.classes, size, pretrained, channels)
    elif zoo == "torchvision":
        model, preprocess = zoos.from_torchvision(member, source.classes, size, pretrained, source.as_pretrained)
    else:
        raise UserError(
            f"'{source.name}' is neither a model nor a model folder.{suggestion(source.name, MODELS)} Use "
            f"{', '.join(MODELS)}, timm:NAME, torchvision:NAME, file.py:factory, file.onnx or a folder's path."
        )
    if channels != 3:
        adapt_stem(model, channels)
        if getattr(model, "transform_input", False):  # it takes only RGB, so the preprocessing does its work
            model.transform_input = False  # type: ignore[assignment]
            preprocess = normalised(preprocess, channels, 0.5, 0.5)
    return model, preprocess


def rebuild(card: Card) -> nn.Module:
    """The network that a card's edits start from, with new weights. It never runs the user's code."""
    assert card.source and card.preprocess and is_rebuildable(card)
    model, _ = _build(card.source, card.preprocess.size, card.preprocess.channels, pretrained=False)
    set_card(model, Card(source=card.source, task=card.task, preprocess=card.preprocess))
    model.eval()
    return model


def _default_form(name: str, size: Size | None, pretrained: bool) -> str | None:
    if name not in MODELS:
        return None
    small = size is not None and max(size) <= SMALL_IMAGE
    return "cifar" if small and not pretrained and "cifar" in MODELS[name].forms else MODELS[name].forms[0]


def _from_name(source: Source, size: Size | None, channels: int, pretrained: bool) -> nn.Module:
    model, preprocess = _build(source, size, channels, pretrained)
    task = MODELS[source.name].task if source.name in MODELS else "classify"
    trained: Trained = "none"
    if pretrained:
        head = zoos.pretrained_classes(source.name) if task == "classify" else 0
        trained = "all" if head and source.classes in (None, head) else "backbone"
    source = source.model_copy(update={"pretrained": trained == "all"})
    card = Card(source=source, task=task, preprocess=preprocess, trained=trained, one_label_per_box=task == "detect")
    set_card(model, card)
    return model


def _from_user_code(source: Source, size: Size | None, gets_weights: bool) -> nn.Module:
    """A factory that returns one of the product's own models passes on what its card says of the input and output."""
    model = from_file(source.name)
    card = card_of(model)
    preprocess = card.preprocess or Preprocess(size=DEFAULT_SIZE)
    update_card(
        model,
        source=source.model_copy(update={"name": str(Path(source.name).absolute())}),
        preprocess=preprocess.model_copy(update={"size": size or preprocess.size}),
        trained="all" if gets_weights else how_trained(source.name, model),
    )
    return model


def _from_onnx(path: Path, size: Size | None, channels: int | None, gets_weights: bool) -> nn.Module:
    from compress.models.onnx_file import open_onnx

    if gets_weights:
        raise UserError(f"{path} holds its own weights. Drop --weights.")
    model = open_onnx(path, size, channels)
    check_class_names(model, card_of(model), path)
    return model


def create(
    name: str | Path,
    classes: int | None = None,
    size: int | str | Size | None = None,
    *,
    pretrained: bool = False,
    weights: str | Path | None = None,
    form: str | None = None,
    channels: int | None = None,
    mean: Values | None = None,
    std: Values | None = None,
) -> nn.Module:
    """Build a built-in network, `timm:NAME`, `torchvision:NAME`, `file.py:factory` or `file.onnx`, in eval mode."""
    name, sides = str(name), None if size is None else parse_size(size)
    if classes is not None and not 1 <= classes <= MAX_CLASSES:
        raise UserError(f"A model needs at least one class and at most {MAX_CLASSES:,}, not {classes}.")
    if form is not None and name not in MODELS:
        raise UserError(f"--form applies only to {', '.join(MODELS)}. Drop it for '{name}'.")
    if pretrained and (runs_user_code(name) or is_onnx(name)):
        raise zoos.no_weights(name)
    channels = stated_channels(channels, mean, std)
    form = form or _default_form(name, sides, pretrained)
    source = validate(Source, {"name": name, "classes": classes, "form": form, "as_pretrained": pretrained}, "MODEL")
    if is_onnx(name):
        model = _from_onnx(Path(name), sides, channels, weights is not None)
        channels = preprocess_of(model).channels
    elif runs_user_code(name):
        model = _from_user_code(source, sides, weights is not None)
        channels = channels or infer_channels(model, preprocess_of(model).size)
    else:
        channels = channels or 3
        model = _from_name(source, sides, channels, pretrained and weights is None)
    if weights is not None:
        load_weights(model, Path(weights))
        update_card(model, trained="all")
        if not pretrained and name.removeprefix("torchvision:") in zoos.RESCALES_ITS_INPUT:
            say("If these weights were tuned from torchvision's, add --pretrained: it turns on their transform_input.")
    update_card(model, preprocess=normalised(preprocess_of(model), channels, mean, std))
    if not is_rebuildable(card_of(model)):
        set_card(model, with_task(card_of(model), model))
    model.eval()
    return model
