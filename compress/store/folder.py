"""A model folder: model.safetensors, and the model's card as model.json."""

import contextlib
import hashlib
import math
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save as serialise
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from compress.card import Card, card_of, example_for, set_card
from compress.errors import UserError, first_line
from compress.files import check_free, staged
from compress.graph.copying import copy_model
from compress.methods import edits
from compress.methods.head import classes_in
from compress.models import is_rebuildable, rebuild, runs_user_code
from compress.models.probe import run_once
from compress.models.user_code import from_file
from compress.models.weights import load_weights
from compress.store import versioned

KIND = "compress-model"
CARD, WEIGHTS = "model.json", "model.safetensors"
# While a folder loads, it may make this many parameters, and this many more for each byte of its weights.
SPARE_PARAMETERS, PARAMETERS_PER_BYTE = 200_000_000, 5
LARGEST_PROBE = 1 << 22  # values in an input; on larger ones, a model is tried without its activations


def _weights(model: nn.Module) -> bytes:
    return serialise({key: value.detach().cpu().contiguous().clone() for key, value in model.state_dict().items()})


def fingerprint(model: nn.Module) -> str:
    """Equal for two models only if their weights are."""
    return hashlib.sha256(_weights(model)).hexdigest()[:16]


def write(model: nn.Module, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    (folder / WEIGHTS).write_bytes(_weights(model))
    versioned.write(folder / CARD, KIND, card_of(model))


def save(model: nn.Module, path: str | Path) -> None:
    """Write a model folder, whole or not at all. A path that already holds something is refused."""
    check_free(Path(path))
    with staged(Path(path)) as scratch:
        write(model, scratch)


@contextlib.contextmanager
def _in_proportion(path: Path) -> Iterator[None]:
    """Refuse a card that asks for a network far larger than its weights, before the memory is written to."""
    allowance = SPARE_PARAMETERS + PARAMETERS_PER_BYTE * (path / WEIGHTS).stat().st_size

    def charge(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        nonlocal allowance
        allowance -= parameter.numel()
        if allowance < 0:
            raise UserError(f"{path / CARD} describes a network far larger than the weights beside it")

    with register_module_parameter_registration_hook(charge):
        yield


def _unedited(card: Card, path: Path, trust_code: bool) -> nn.Module:
    if is_rebuildable(card):
        with _in_proportion(path):
            return rebuild(card)
    if card.source is None or card.preprocess is None or not runs_user_code(card.source.name):
        raise UserError(f"{path} was saved from a module of your own. Load it with compress.load(path, base=module).")
    if not trust_code:
        raise UserError(
            f"Loading {path} would run {card.source.name}. If you trust that file, pass --trust-code "
            "(in Python, trust_code=True or base=module)."
        )
    return from_file(card.source.name)


def _replay(model: nn.Module, card: Card, path: Path) -> None:
    try:
        with _in_proportion(path):
            for edit in card.edits[len(card_of(model).edits) :]:
                edits.apply(model, edit)
    except (AttributeError, AssertionError, ArithmeticError, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise UserError(
            f"The edits in {path / CARD} do not fit the model they start from: {first_line(error)}."
        ) from error


def _check_class_names(model: nn.Module, origin: Path | str) -> None:
    card = card_of(model)
    if not (card.class_names and card.preprocess):
        return
    shape = (1, card.preprocess.channels, *card.preprocess.size)
    if math.prod(shape) > LARGEST_PROBE:
        outputs = run_once(copy_model(model).to("meta"), torch.empty(shape, device="meta"))
    else:
        outputs = run_once(model, example_for(model))
    count = classes_in(outputs, card.task)
    if count not in (None, len(card.class_names)):
        raise UserError(f"{origin}: class_names has {len(card.class_names)} names, and the model has {count} classes.")


def load(path: str | Path, base: nn.Module | None = None, *, trust_code: bool = False) -> nn.Module:
    """The model in a folder, in eval mode. `base` is the module that it was swapped from, and is left untouched."""
    path = Path(path)
    for name in (CARD, WEIGHTS):
        if not (path / name).is_file():
            raise UserError(f"{path} is not a model folder: it has no {name}. Check the path.")
    card = versioned.read(path / CARD, KIND, Card)
    if base is not None:  # the folder's own source was not vouched for, and must not be there for a later step to run
        card = card.model_copy(update={"source": card_of(base).source})
    with torch.random.fork_rng(devices=[]):
        model = _unedited(card, path, trust_code) if base is None else copy_model(base)
        _replay(model, card, path)
    load_weights(model, path / WEIGHTS)
    set_card(model, card)
    _check_class_names(model, path / CARD)
    return model.eval()
