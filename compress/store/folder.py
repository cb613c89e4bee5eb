"""A model folder: model.safetensors, and the model's card as model.json."""

import copy
import hashlib
from pathlib import Path

import torch
from safetensors.torch import save as serialise
from torch import nn

from compress.card import Card, card_of, set_card
from compress.errors import UserError, first_line
from compress.files import check_free, staged
from compress.methods import edits
from compress.models import create, runs_user_code
from compress.models.weights import load_weights
from compress.store import versioned

KIND = "compress-model"
CARD, WEIGHTS = "model.json", "model.safetensors"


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


def _base(card: Card, path: Path, trust_code: bool) -> nn.Module:
    if card.source is None or card.preprocess is None:
        raise UserError(f"{path} was saved from a module of your own. Load it with compress.load(path, base=module).")
    if runs_user_code(card.source.name) and not trust_code:
        raise UserError(
            f"Loading {path} would run {card.source.name}. If you trust that file, pass --trust-code "
            "(in Python, trust_code=True or base=module)."
        )
    with torch.random.fork_rng(devices=[]):
        return create(card.source.name, card.source.classes, card.preprocess.size, form=card.source.form)


def load(path: str | Path, base: nn.Module | None = None, *, trust_code: bool = False) -> nn.Module:
    """The model in a folder, in eval mode. `base` is the module that it was swapped from, and is left untouched."""
    path = Path(path)
    if not (path / CARD).is_file():
        raise UserError(f"{path} is not a model folder: it has no {CARD}. Check the path.")
    card = versioned.read(path / CARD, KIND, Card)
    model = _base(card, path, trust_code) if base is None else copy.deepcopy(base)
    try:
        for edit in card.edits[len(card_of(model).edits) :]:
            edits.apply(model, edit)
    except (AttributeError, AssertionError, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise UserError(
            f"The edits in {path / CARD} do not fit the model they start from: {first_line(error)}."
        ) from error
    load_weights(model, path / WEIGHTS)
    set_card(model, card)
    return model.eval()
