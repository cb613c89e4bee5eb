"""Networks that a Python file of the user's makes: `file.py:factory`."""

import runpy
import sys
from pathlib import Path
from unittest import mock

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from compress.card import Trained, update_card
from compress.errors import UserError, first_line, suggestion


def runs_user_code(name: str) -> bool:
    return name.rpartition(":")[0].endswith(".py")


def from_file(name: str) -> nn.Module:
    """Run `file.py` and call its `factory` with no arguments."""
    filename, _, factory = name.rpartition(":")
    if not Path(filename).is_file():
        raise UserError(f"{filename} is not a file. Write the model as path/to/file.py:factory.")
    folder = str(Path(filename).resolve().parent)
    sys.path.insert(0, folder)  # as `python file.py` does, for its own imports
    try:
        namespace = runpy.run_path(filename)
        model = namespace[factory]() if factory in namespace else None
    except Exception as error:
        raise UserError(f"{name} raised {type(error).__name__}: {first_line(error)}.") from error
    finally:
        sys.path.remove(folder)
    if not isinstance(model, nn.Module):
        raise UserError(f"{filename} has no '{factory}' that returns an nn.Module.{suggestion(factory, namespace)}")
    update_card(model, methods=(), edits=())  # whatever the factory did, it does again each time
    return model


def _filters(model: nn.Module) -> list[torch.Tensor]:
    """The weights that a new network draws at random, unlike its biases, norms and layers that start at a constant."""
    weights = [weight.detach() for weight in model.parameters() if not is_lazy(weight) and weight.ndim > 1]
    return [weight for weight in weights if weight.numel() and weight.min() != weight.max()]


def how_trained(name: str, model: nn.Module) -> Trained:
    """Weights that the factory loads come out the same when it runs again on other random numbers."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(torch.initial_seed() ^ 1)
        with mock.patch.object(torch, "manual_seed"):  # or a factory that seeds itself would draw the same weights
            again = from_file(name)
    pairs = list(zip(_filters(model), _filters(again), strict=False))
    loaded = sum(first.numel() for first, second in pairs if first.equal(second))
    drawn = sum(first.numel() for first, _ in pairs) - loaded
    if not drawn and not any(map(is_lazy, model.parameters())):
        return "all"
    return "backbone" if loaded > drawn else "none"  # a few fixed filters do not make a backbone
