"""Networks from timm and torchvision, with the preprocessing that their weights were trained on."""

import contextlib
import math
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from compress.card import Preprocess, Size
from compress.errors import UserError, suggestion
from compress.models.checkpoints import plain_name
from compress.models.weights import load_state, misfit

IMAGENET_CLASSES = 1000
RESCALES_ITS_INPUT = ("googlenet", "inception_v3")  # if pretrained: from ImageNet's normalisation to -1..1


def no_weights(name: str) -> UserError:
    return UserError(f"There are no pretrained weights for {name}. Drop --pretrained, or pass --weights FILE.")


@contextlib.contextmanager
def downloading(name: str, pretrained: bool) -> Iterator[None]:
    """Each zoo has its own HTTP client, and so its own exceptions."""
    try:
        yield
    except Exception as error:
        if not pretrained:
            raise
        cause = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
        raise UserError(
            f"Could not get the pretrained weights of {name}: {cause}. Check the connection, or pass --weights FILE."
        ) from error


def _timm_config(name: str) -> Any:
    """Only a name in timm's own registry has one. Its hf-hub: and local-dir: names would read a stranger's files."""
    import timm

    if not re.fullmatch(r"[\w.-]+", name) or not timm.is_model(name):
        raise UserError(f"timm has no model '{name}'.{suggestion(name, timm.list_models())}")
    try:
        return timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise UserError(f"timm has no weights '{name}'.{suggestion(name, timm.list_pretrained())}") from error


def pretrained_classes(name: str) -> int:
    """The outputs of the layer that comes with a network's pretrained weights: 0 if they are only a backbone's."""
    zoo, _, member = name.partition(":")
    return _timm_config(member).num_classes if zoo == "timm" else IMAGENET_CLASSES


def from_timm(
    name: str, classes: int | None, size: Size | None, pretrained: bool, channels: int = 3
) -> tuple[nn.Module, Preprocess]:
    import timm

    registered = _timm_config(name)
    if pretrained and not (registered and registered.has_weights):
        raise no_weights(name)
    with downloading(name, pretrained):
        model = timm.create_model(name, pretrained=pretrained, num_classes=classes, in_chans=channels)
        config = model.pretrained_cfg
        new_head = classes not in (None, config["num_classes"])
        if pretrained and new_head:  # timm checks that no weights are missing only when it keeps their head
            with torch.random.fork_rng(devices=[]):
                timm.create_model(name, pretrained=True)
    head = model.get_classifier()
    if new_head and isinstance(head, nn.Linear):
        nn.init.normal_(head.weight, std=0.01)  # timm's scale grows as classes get fewer, and wrecks a fine-tuning
    crop_mode = config.get("crop_mode", "center")
    return model, Preprocess(
        size=size or config["input_size"][1:],
        fit="crop" if crop_mode == "center" else crop_mode,
        crop=config["crop_pct"],
        interpolation=config["interpolation"],
        mean=config["mean"],
        std=config["std"],
    )


def _torchvision_arguments(name: str, weights: Any, as_pretrained: bool) -> dict[str, Any]:
    """What torchvision's builders change when they are given weights."""
    if name in RESCALES_ITS_INPUT:
        return {"transform_input": as_pretrained, "init_weights": True}
    if name.startswith("vit_") and as_pretrained:
        return {"image_size": weights.meta["min_size"][0]}
    return {}


def _load_pretrained(model: nn.Module, name: str, weights: Any, classes: int) -> None:
    with downloading(name, pretrained=True):
        stored = weights.get_state_dict(progress=False, check_hash=True, weights_only=True)
    state = {plain_name(key): value for key, value in stored.items()}
    for key, own in model.state_dict().items():
        in_head = key in state and (state[key].shape[:1], own.shape[:1]) == ((IMAGENET_CLASSES,), (classes,))
        if in_head and classes != IMAGENET_CLASSES:
            state[key] = own
    if cause := misfit(model, state):
        raise UserError(f"torchvision's file of weights does not fit {name}: {cause}. Delete it from the cache.")
    load_state(model, state)


def _crop_share(crop: int, resize: int) -> float:
    """The share from which floor(crop / share) gives `resize` back, in spite of rounding."""
    share = crop / resize
    return share if crop / share >= resize else math.nextafter(share, 0)


def from_torchvision(
    name: str, classes: int | None, size: Size | None, pretrained: bool, as_pretrained: bool = False
) -> tuple[nn.Module, Preprocess]:
    from torchvision import models

    known = models.list_models(models)
    if name not in known:
        raise UserError(f"torchvision has no classifier '{name}'.{suggestion(name, known)}")
    weights, classes = models.get_model_weights(name).DEFAULT, classes or IMAGENET_CLASSES
    model = models.get_model(name, num_classes=classes, **_torchvision_arguments(name, weights, as_pretrained))
    if pretrained:
        _load_pretrained(model, name, weights, classes)
    recipe = weights.transforms()
    return model, Preprocess(
        size=size or (recipe.crop_size[0], recipe.crop_size[-1]),
        crop=_crop_share(recipe.crop_size[0], recipe.resize_size[0]),
        interpolation=recipe.interpolation.value,
        mean=recipe.mean,
        std=recipe.std,
    )
