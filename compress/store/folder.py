"""A model folder: model.safetensors, the model's card as model.json and, if no name rebuilds it, model.onnx."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from compress.card import Card, card_of, example_for, set_card
from compress.console import say
from compress.data.batches import stack_batches
from compress.errors import UserError, first_line
from compress.files import check_free, staged, validate, write_bytes
from compress.graph.copying import copy_model, float_copy
from compress.methods import edits
from compress.models import is_onnx, is_rebuildable, rebuild, runs_user_code
from compress.models.channels import Values
from compress.models.classes import LARGEST_PROBE, check_class_names, with_task
from compress.models.probe import agree, run_once
from compress.models.user_code import from_file
from compress.models.weights import fingerprint, load_weights, serialise
from compress.store import versioned
from compress.store.own_input import input_of

__all__ = ["CARD", "FILES", "KIND", "WEIGHTS", "calibration_of", "fingerprint", "load", "save", "write"]

KIND = "compress-model"
FILES = CARD, WEIGHTS, GRAPH = "model.json", "model.safetensors", "model.onnx"
CALIBRATION = "calibration.safetensors"
# While a folder loads, it may make this many parameters, and this many more for each byte of its weights.
SPARE_PARAMETERS, PARAMETERS_PER_BYTE = 200_000_000, 5


def _needs_graph(card: Card) -> bool:
    return card.preprocess is not None and (card.source is None or is_onnx(card.source.name))


def _plain_copy(model: nn.Module, card: Card) -> nn.Module:
    twin = float_copy(model)
    set_card(twin, card)
    return twin


def _try_graph(model: nn.Module, card: Card, path: Path) -> None:
    from compress.store.graph_file import write_graph

    try:
        with torch.random.fork_rng(devices=[]):
            write_graph(_plain_copy(model, card), path)
    except OSError:
        raise
    except Exception as error:  # whatever the user's code or the exporter raises, the weights are worth saving
        path.unlink(missing_ok=True)
        say(f"{first_line(error)}. So its folder opens only with compress.load(path, base=module).")


def _write(model: nn.Module, card: Card, folder: Path, graph: bool) -> None:
    folder.mkdir(exist_ok=True)
    (folder / WEIGHTS).write_bytes(serialise(model))
    versioned.write(folder / CARD, KIND, card)
    if graph and _needs_graph(card):
        _try_graph(model, card, folder / GRAPH)


def write(model: nn.Module, folder: Path, *, graph: bool = True, calibration: Tensor | None = None) -> None:
    _write(model, card_of(model), folder, graph)
    if calibration is not None:
        write_calibration(calibration, folder)


def write_calibration(images: Tensor, folder: Path) -> None:
    """Preprocessed images, from which the same int8 model can be built again without the data."""
    write_bytes(folder / CALIBRATION, safetensors.torch.save({"images": images.detach().cpu().float().contiguous()}))


def calibration_of(path: str | Path) -> Tensor | None:
    file = Path(path) / CALIBRATION
    if not file.is_file():
        return None
    try:
        return safetensors.torch.load_file(file)["images"]
    except (safetensors.SafetensorError, KeyError) as error:
        raise UserError(f"{file} is damaged. Remove it, and pass --data to calibrate on.") from error


def _reopens_alike(model: nn.Module, card: Card, folder: Path) -> bool:
    """False for a network from a zoo that its user has changed by hand, which its name no longer rebuilds."""
    assert card.preprocess
    if card.preprocess.channels * math.prod(card.preprocess.size) > LARGEST_PROBE:
        return True
    try:
        reopened = load(folder)
        example = example_for(reopened)
        return agree(run_once(reopened, example), run_once(_plain_copy(model, card), example))
    except UserError:
        return False


def save(
    model: nn.Module,
    path: str | Path,
    *,
    class_names: Sequence[str] | None = None,
    mean: Values | None = None,
    std: Values | None = None,
    example: Tensor | None = None,
    calibration: Iterable[Any] | None = None,
) -> None:
    """Write a model folder, whole or not at all. A path that already holds something is refused.

    The folder records the other arguments, and `model` is left as it is. `example` gives the input's size and channels.
    """
    if not isinstance(model, nn.Module):
        raise UserError(f"save takes the module itself, and not a {type(model).__name__}.")
    check_free(Path(path))
    changes = {"preprocess": input_of(model, example, mean, std)}
    names = {} if class_names is None else {"class_names": class_names}
    card = validate(Card, dict(card_of(model)) | changes | names, "The model to save")
    card = with_task(card, model)
    check_class_names(model, card, "The model to save")
    images = None if calibration is None else stack_batches(calibration, example_for(_plain_copy(model, card)))
    with staged(Path(path)) as scratch:
        _write(model, card, scratch, graph=True)
        if is_rebuildable(card) and not _reopens_alike(model, card, scratch):
            _write(model, card.model_copy(update={"source": None}), scratch, graph=True)
        if images is not None:
            write_calibration(images, scratch)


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


def _from_graph(card: Card, path: Path) -> nn.Module:
    """The graph is that of the edited network, so no edits are left to replay."""
    from compress.store.graph_file import read_graph

    model = read_graph(path / GRAPH, card)
    set_card(model, card.model_copy(update={"edits": ()}))
    return model


def _from_weights(card: Card, path: Path, base: nn.Module | None, trust_code: bool) -> nn.Module:
    if base is not None:  # the folder's own source was not vouched for, and must not be there for a later step to run
        card = card.model_copy(update={"source": card_of(base).source})
    model = _unedited(card, path, trust_code) if base is None else copy_model(base)
    _replay(model, card, path)
    load_weights(model, path / WEIGHTS)
    set_card(model, card)
    return model


def load(path: str | Path, base: nn.Module | None = None, *, trust_code: bool = False) -> nn.Module:
    """The model in a folder, in eval mode. `base` is the module that it was swapped from, and is left untouched."""
    path = Path(path)
    for name in (CARD, WEIGHTS):
        if not (path / name).is_file():
            raise UserError(f"{path} is not a model folder: it has no {name}. Check the path.")
    card = versioned.read(path / CARD, KIND, Card)
    by_graph = base is None and _needs_graph(card) and (path / GRAPH).is_file()
    with torch.random.fork_rng(devices=[]):
        model = _from_graph(card, path) if by_graph else _from_weights(card, path, base, trust_code)
    check_class_names(model, card, path / CARD)
    if not is_rebuildable(card):
        set_card(model, with_task(card_of(model), model))
    model.eval()
    return model
