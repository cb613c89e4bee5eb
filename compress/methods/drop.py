"""Removing whole residual blocks: those that change the outputs least when each alone is skipped."""

from fnmatch import fnmatchcase

from pydantic import Field
from torch import Tensor, nn

from compress.errors import UserError, suggestion
from compress.graph.copying import copy_model
from compress.graph.residuals import Residual, find_residuals
from compress.graph.trace import check_runs, evaluating
from compress.methods.editor import Editor
from compress.methods.edits import Remove
from compress.methods.method import CommonOptions, Method, Settings
from compress.outputs import leaves

RANKING_IMAGES = 64


class DropOptions(CommonOptions):
    blocks: float = Field(default=0.5, gt=0, le=1)  # the share of the residual blocks to remove, unless they are named


def _without(block: Residual, model: nn.Module, images: Tensor) -> list[Tensor] | None:
    """The outputs with the block skipped. None if the code around it needs more of it than a call with one map."""
    skipping = copy_model(model)
    Remove(layer=block.name).apply(skipping)
    try:
        with evaluating(skipping):
            return leaves(check_runs(skipping, images.clone()))
    except (UserError, AttributeError):
        return None


def _removable(editor: Editor) -> list[Residual]:
    return [block for block in find_residuals(editor.graph) if any(map(block.holds, editor.deployed))]


def _least_missed_first(editor: Editor, blocks: list[Residual]) -> list[Residual]:
    images = editor.example if editor.images is None else editor.images[:RANKING_IMAGES]
    with evaluating(editor.model):
        wanted = leaves(editor.model(images.clone()))
    errors = {}
    for block in blocks:
        if outputs := _without(block, editor.model, images):
            pairs = ((got, own) for got, own in zip(outputs, wanted, strict=True) if own.is_floating_point())
            errors[block] = sum((got - own).square().sum() / (own.square().sum() + 1e-12) for got, own in pairs)
    return sorted(errors, key=lambda block: float(errors[block]))


def _named(editor: Editor, blocks: list[Residual], pattern: str) -> list[Residual]:
    globs = ("*",) if pattern == "all" else (pattern, f"{pattern}.*")
    matches = [block for block in blocks if any(fnmatchcase(block.name, glob) for glob in globs)]
    if not matches:
        names = [block.name for block in blocks]
        raise UserError(
            f"--layers '{pattern}' matches no residual block.{suggestion(pattern, names)} They are {', '.join(names)}."
        )
    return [block for block in matches if _without(block, editor.model, editor.example)]


def _drop(editor: Editor, options: DropOptions) -> None:
    chosen = blocks = _removable(editor)
    if blocks and options.layers == ("auto",):
        ranked = _least_missed_first(editor, blocks)
        chosen = ranked[: max(1, round(options.blocks * len(ranked)))]
    elif blocks:
        chosen = [block for pattern in options.layers for block in _named(editor, blocks, pattern)]
    if not chosen:
        raise UserError("This model has no residual block that can be removed as a module. Try --method prune.")
    for block in filter(chosen.__contains__, blocks):
        editor.apply(Remove(layer=block.name))


def _candidates(editor: Editor) -> dict[str, list[Settings]]:
    return {block.name: [{}] for block in _removable(editor)}


DROP = Method(_drop, DropOptions, _candidates)
