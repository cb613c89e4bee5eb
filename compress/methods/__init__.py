"""The ways to make a model cheaper."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from pydantic import create_model
from torch import Tensor, nn

from compress.card import Preprocess, card_of, default_preprocess, update_card
from compress.data.batches import stack_batches
from compress.errors import UserError, check_choice
from compress.files import validate
from compress.graph.copying import copy_model
from compress.graph.counts import count
from compress.graph.trace import example_like
from compress.methods import drop, edits, ghost, grey, l1, micro, prune, resize, width
from compress.methods.editor import Editor
from compress.methods.edits.materialise import has_computed_weights
from compress.methods.method import CommonOptions, Method
from compress.methods.refit import refit
from compress.models import is_rebuildable, rebuild

METHODS = {
    "ghost": ghost.GHOST,
    "ghost-pe": ghost.GHOST_PE,
    "ghost-pc": ghost.GHOST_PC,
    "micro": micro.MICRO,
    "l1": l1.L1,
    "width": width.WIDTH,
    "prune": prune.PRUNE,
    "drop": drop.DROP,
    "resize": resize.RESIZE,
    "grey": grey.GREY,
}
PAPER_METHODS = ("ghost", "ghost-pe", "ghost-pc", "micro", "l1", "width")  # what a study compares by default
HOW_MUCH = {"drop": "--blocks", "resize": "--scale", "grey": None}

if TYPE_CHECKING:

    class Options(ghost.GatedOptions, micro.MicroOptions, l1.L1Options, drop.DropOptions, resize.ResizeOptions): ...

else:
    # The options of all methods together, for callers that pass one set to several, as `ghost-pe+l1` does.
    Options = create_model(
        "Options",
        __base__=CommonOptions,
        **{
            name: (field.annotation, field)
            for method in METHODS.values()
            for name, field in method.options.model_fields.items()
        },
    )


def check_options(name: str, options: CommonOptions) -> Method:
    """A budget that the method would ignore is refused."""
    method = METHODS[check_choice("method", name, METHODS)]
    macs, keep = getattr(options, "macs", None), getattr(options, "keep", None)
    if macs is not None and not method.budgeted:
        option = HOW_MUCH.get(name, "--layers")
        advice = f" For {name}, choose how much with {option}." if option else ""
        raise UserError(f"--macs applies to l1, prune and width.{advice}")
    if keep is not None and ("keep" not in method.options.model_fields or macs is not None):
        raise UserError("keep applies to l1 and prune, in place of macs. Drop one of them.")
    return method


def reinitialised(model: nn.Module) -> nn.Module:
    """A copy with new weights, drawn as its own family draws them where that is known."""
    card = card_of(model)
    fresh = copy_model(model)
    if has_computed_weights(fresh):
        edits.apply(fresh, edits.Materialise())
    if is_rebuildable(card):
        rebuilt = rebuild(card)
        for edit in card.edits:
            edits.apply(rebuilt, edit)
        fresh.load_state_dict(rebuilt.state_dict())
    else:
        for module in reversed(list(fresh.modules())):  # a module after its parts, since it may give them another start
            getattr(module, "reset_parameters", lambda: None)()
    update_card(fresh, trained="none")
    return fresh


def _ghost_share(model: nn.Module, example: Tensor) -> float:
    """The share of the MACs that ghost-pe keeps."""
    options = ghost.GatedOptions(from_scratch=True)
    editor = Editor(copy_model(model), example, options)
    if all(unit.obstacle for unit in editor.units):
        raise UserError("This model has no pointwise units for ghost-pe to set a budget by. Pass --macs, such as 0.5.")
    ghost.GHOST_PE.run(editor, options)
    return min(1.0, count(editor.model, example).macs / count(model, example).macs)


def _own_options(method: Method, options: CommonOptions, model: nn.Module, example: Tensor) -> CommonOptions:
    settings = options.model_dump(include=set(method.options.model_fields))
    if method.budgeted and settings.get("macs") is None and settings.get("keep") is None:
        settings["macs"] = _ghost_share(model, example)
    return method.options(**settings)


def input_for(model: nn.Module, example: Tensor) -> Preprocess:
    return card_of(model).preprocess or default_preprocess((example.shape[-2], example.shape[-1]), example.shape[1])


@torch.no_grad()
def apply_method(
    model: nn.Module, name: str, example: Tensor, options: CommonOptions, images: Tensor | None = None
) -> Editor:
    """Swap a copy of `model`, and refit it on `images` if it inherits weights."""
    method = check_options(name, options)
    options = _own_options(method, options, model, example)
    inherits = method.inherits and not options.from_scratch
    editor = Editor(copy_model(model) if inherits else reinitialised(model), example, options)
    editor.images = images if inherits else None
    update_card(editor.model, preprocess=input_for(model, example))
    earlier_edits = card_of(editor.model).edits
    method.run(editor, options)
    card = card_of(editor.model)
    if card.edits == earlier_edits and not method.budgeted:
        reasons = "; ".join(sorted(set(editor.skipped.values())))
        raise UserError(f"None of the chosen units can take {name} ({reasons}). See `compress inspect`.")
    update_card(editor.model, methods=(*card.methods, name), precision="fp32", runtime=None)
    if inherits and images is not None:
        refit(editor.model, model, editor.lineage, images)
    return editor


@torch.inference_mode(False)
def swap(
    model: nn.Module, method: str, example: Tensor, *, calibration: Iterable[Any] | None = None, **options: Any
) -> nn.Module:
    """A cheaper copy of `model` that inherits its weights.

    `calibration` is batches of preprocessed training images, on which the layers after each change are refitted.
    `options` are the fields of `Options`: layers, macs, from_scratch and the settings of the blocks.
    """
    example = example_like(model, example)
    images = stack_batches(calibration, example)
    if images is not None:
        images = images.to(example)
    return apply_method(model, method, example, validate(Options, options, "swap"), images).model


@torch.no_grad()
def narrow(model: nn.Module, example: Tensor, share: float) -> nn.Module:
    """A freshly initialised copy of `model` with about `share` of the width in every layer."""
    editor = Editor(reinitialised(model), example)
    width.narrow(editor, share)
    return editor.model
