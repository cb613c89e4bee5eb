"""Networks by name."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torch import nn

from compress.card import Card, Preprocess, Size, Source, TaskName, parse_size, set_card
from compress.errors import UserError, check_choice, suggestion
from compress.models import mobilenet, tcpd, zoos
from compress.models.weights import load_weights

IMAGENET_CLASSES = 1000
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
ZOOS = {"timm": zoos.from_timm, "torchvision": zoos.from_torchvision}


def runs_user_code(name: str) -> bool:
    return name.rpartition(":")[0].endswith(".py")


def create(
    name: str,
    classes: int | None = None,
    size: int | str | Size | None = None,
    *,
    pretrained: bool = False,
    weights: str | Path | None = None,
    form: str | None = None,
) -> nn.Module:
    """Build a built-in network, `timm:NAME`, `torchvision:NAME` or `file.py:factory`, in eval mode."""
    sides = None if size is None else parse_size(size)
    if classes is not None and classes < 1:
        raise UserError(f"A model needs at least one class, not {classes}.")
    family, (zoo, _, member) = MODELS.get(name), name.partition(":")
    if family:
        small = "cifar" in family.forms and sides is not None and max(sides) <= SMALL_IMAGE and not pretrained
        form = check_choice("form", form or ("cifar" if small else family.forms[0]), family.forms)
        model, preprocess = family.build(classes, sides, form, pretrained)
    elif form is not None:
        raise UserError(f"--form applies only to {', '.join(MODELS)}. Drop it for '{name}'.")
    elif runs_user_code(name):
        model, preprocess = zoos.from_file(name, sides, pretrained)
    elif zoo in ZOOS:
        model, preprocess = ZOOS[zoo](member, classes, sides, pretrained)
    else:
        raise UserError(
            f"'{name}' is neither a model nor a model folder.{suggestion(name, MODELS)} "
            f"Use {', '.join(MODELS)}, timm:NAME, torchvision:NAME, file.py:factory or a folder's path."
        )
    if weights is not None:
        load_weights(model, Path(weights))
    task = family.task if family else "classify"
    whole = weights is not None or (pretrained and task == "classify" and classes in (None, IMAGENET_CLASSES))
    card = Card(
        source=Source(
            name=str(Path(name).absolute()) if runs_user_code(name) else name,
            classes=classes,
            form=form,
            pretrained=pretrained and weights is None,
        ),
        task=task,
        preprocess=preprocess,
        trained="all" if whole else "backbone" if pretrained else "none",
    )
    set_card(model, card)
    return model.eval()
