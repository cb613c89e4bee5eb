"""Networks from elsewhere: timm, torchvision and the user's own Python files."""

import contextlib
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path

from torch import nn

from compress.card import Preprocess, Size
from compress.errors import UserError, first_line, suggestion
from compress.models.weights import load_state

DEFAULT_SIZE = (224, 224)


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
        raise UserError(
            f"Could not get the pretrained weights of {name}: {first_line(error)}. "
            "Check the connection, or pass --weights FILE."
        ) from error


def from_timm(name: str, classes: int | None, size: Size | None, pretrained: bool) -> tuple[nn.Module, Preprocess]:
    import timm

    if not timm.is_model(name):
        raise UserError(f"timm has no model '{name}'.{suggestion(name, timm.list_models())}")
    with downloading(name, pretrained):
        model = timm.create_model(name, pretrained=pretrained, num_classes=classes)
    config = model.pretrained_cfg
    head = model.get_classifier()
    if classes not in (None, config["num_classes"]) and isinstance(head, nn.Linear):
        nn.init.normal_(head.weight, std=0.01)  # timm's scale grows as classes get fewer, and wrecks a fine-tuning
    return model, Preprocess(
        size=size or config["input_size"][1:],
        crop=config["crop_pct"],
        interpolation=config["interpolation"],
        mean=config["mean"],
        std=config["std"],
    )


def from_torchvision(
    name: str, classes: int | None, size: Size | None, pretrained: bool
) -> tuple[nn.Module, Preprocess]:
    from torchvision import models

    known = models.list_models(models)
    if name not in known:
        raise UserError(f"torchvision has no classifier '{name}'.{suggestion(name, known)}")
    weights = models.get_model_weights(name).DEFAULT
    model = models.get_model(name, num_classes=classes or 1000)
    if pretrained:
        with downloading(name, pretrained):
            state = weights.get_state_dict(progress=False, check_hash=True, weights_only=True)
        own = model.state_dict()  # a classifier of another width keeps its fresh weights
        load_state(
            model, own | {key: value for key, value in state.items() if key in own and value.shape == own[key].shape}
        )
    recipe = weights.transforms()
    return model, Preprocess(
        size=size or (recipe.crop_size[0], recipe.crop_size[-1]),
        crop=min(1.0, recipe.crop_size[0] / recipe.resize_size[0]),
        interpolation=recipe.interpolation.value,
        mean=recipe.mean,
        std=recipe.std,
    )


def from_file(name: str, size: Size | None, pretrained: bool) -> tuple[nn.Module, Preprocess]:
    """Run `file.py` and call its `factory` with no arguments."""
    filename, _, factory = name.rpartition(":")
    if pretrained:
        raise no_weights(name)
    if not Path(filename).is_file():
        raise UserError(f"{filename} is not a file. Write the model as path/to/file.py:factory.")
    sys.path.insert(0, str(Path(filename).resolve().parent))  # as `python file.py` does, for its own imports
    try:
        namespace = runpy.run_path(filename)
        model = namespace[factory]() if factory in namespace else None
    except Exception as error:
        raise UserError(f"{name} raised {type(error).__name__}: {first_line(error)}.") from error
    finally:
        sys.path.pop(0)
    if not isinstance(model, nn.Module):
        raise UserError(f"{filename} has no '{factory}' that returns an nn.Module.{suggestion(factory, namespace)}")
    return model, Preprocess(size=size or DEFAULT_SIZE)
