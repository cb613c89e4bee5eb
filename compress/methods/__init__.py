"""The ways to make a model cheaper."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from compress.card import Preprocess, card_of, update_card
from compress.errors import UserError, check_choice
from compress.files import validate
from compress.graph.trace import trace
from compress.graph.units import Unit
from compress.methods import edits, ghost, l1, micro, width
from compress.methods.base import Options, Surgery
from compress.methods.refit import refit
from compress.models import create, runs_user_code


@dataclass(frozen=True)
class Method:
    run: Callable[[Surgery], None]
    budgeted: bool = False  # takes --macs
    inherits: bool = True


def _blocks(swap_units: Callable[[Surgery, list[Unit]], None], meant_for: str) -> Method:
    return Method(lambda surgery: swap_units(surgery, surgery.choose(meant_for)))


METHODS = {
    "ghost": _blocks(partial(ghost.swap, "ghost"), "expand"),
    "ghost-pe": _blocks(partial(ghost.swap, "ghost-pe"), "expand"),
    "ghost-pc": _blocks(partial(ghost.swap, "ghost-pc"), "project"),
    "micro": _blocks(micro.swap, "expand"),
    "l1": Method(l1.swap, budgeted=True),
    "width": Method(width.swap, budgeted=True, inherits=False),
}


def check_options(method: str, options: Options) -> Method:
    chosen = METHODS[check_choice("method", method, METHODS)]
    if options.macs is not None and not chosen.budgeted:
        raise UserError(f"--macs applies to l1 and width. For {method}, choose how much to swap with --layers.")
    if options.keep is not None and (method != "l1" or options.macs is not None):
        raise UserError("keep applies to l1, in place of macs. Drop one of them.")
    return chosen


def reinitialised(model: nn.Module) -> nn.Module:
    """A copy with new weights, drawn as its own family draws them where that is known."""
    card = card_of(model)
    fresh = copy.deepcopy(model)
    if card.source and card.preprocess and not runs_user_code(card.source.name):
        rebuilt = create(card.source.name, card.source.classes, card.preprocess.size, form=card.source.form)
        for edit in card.edits:
            edits.apply(rebuilt, edit)
        fresh.load_state_dict(rebuilt.state_dict())
    else:
        for module in fresh.modules():
            getattr(module, "reset_parameters", lambda: None)()
    update_card(fresh, trained="none")
    return fresh


def _ghost_share(model: nn.Module, example: Tensor) -> float:
    """The share of the MACs that ghost-pe keeps."""
    surgery = Surgery(copy.deepcopy(model), example, Options(from_scratch=True))
    if all(unit.obstacle for unit in surgery.units):
        raise UserError("This model has no pointwise units for ghost-pe to set a budget by. Pass --macs, such as 0.5.")
    METHODS["ghost-pe"].run(surgery)
    after = trace(surgery.model, example, training_outputs=True)
    return min(1.0, sum(op.macs for op in after.ops) / sum(op.macs for op in surgery.graph.ops))


@torch.no_grad()
def operate(model: nn.Module, method: str, example: Tensor, options: Options, images: Tensor | None = None) -> Surgery:
    """Swap a copy of `model`, and refit it on `images` if it inherits weights."""
    chosen = check_options(method, options)
    if chosen.budgeted and options.macs is None and options.keep is None:
        options = options.model_copy(update={"macs": _ghost_share(model, example)})
    inherits = chosen.inherits and not options.from_scratch
    surgery = Surgery(copy.deepcopy(model) if inherits else reinitialised(model), example, options)
    chosen.run(surgery)
    card = card_of(surgery.model)
    if card.edits == card_of(model).edits and not chosen.budgeted:
        reasons = "; ".join(sorted(set(surgery.skipped.values())))
        raise UserError(f"None of the chosen units can take {method} ({reasons}). See `compress inspect`.")
    preprocess = card.preprocess or Preprocess(size=(example.shape[-2], example.shape[-1]))
    update_card(surgery.model, methods=(*card.methods, method), preprocess=preprocess)
    if inherits and images is not None:
        refit(surgery.model, model, surgery.lineage, images)
    return surgery


def stack_batches(calibration: Iterable[Any] | None, example: Tensor) -> Tensor | None:
    """Images or batches of them, with or without their labels as a DataLoader gives them, as one batch."""
    if calibration is None:
        return None
    batches = [torch.as_tensor(batch[0] if isinstance(batch, tuple | list) else batch) for batch in calibration]
    if not batches or any(batch.shape[-3:] != example.shape[1:] or not batch.is_floating_point() for batch in batches):
        size = "×".join(map(str, example.shape[1:]))
        raise UserError(f"calibration must hold at least one batch, and each must be N×{size} preprocessed floats.")
    return torch.cat([batch.detach().cpu().float().reshape(-1, *example.shape[1:]) for batch in batches])


def swap(
    model: nn.Module, method: str, example: Tensor, *, calibration: Iterable[Any] | None = None, **options: Any
) -> nn.Module:
    """A cheaper copy of `model` that inherits its weights.

    `calibration` is batches of preprocessed training images, on which the layers after each change are refitted.
    `options` are the fields of `Options`: layers, macs, from_scratch and the settings of the blocks.
    """
    images = stack_batches(calibration, example)
    return operate(
        model, method, example, validate(Options, options, "swap"), images if images is None else images.to(example)
    ).model


@torch.no_grad()
def narrow(model: nn.Module, example: Tensor, share: float) -> nn.Module:
    """A freshly initialised copy of `model` with about `share` of the width in every layer."""
    surgery = Surgery(reinitialised(model), example, Options())
    width.narrow(surgery, share)
    return surgery.model
