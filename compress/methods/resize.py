"""A smaller input, for a model whose outputs do not depend on the size, or for TCPD."""

import contextlib
import math

import torch
from pydantic import Field

from compress.card import Size, card_of
from compress.errors import UserError
from compress.graph.trace import check_runs, evaluating
from compress.graph.units import pooled_ops
from compress.methods.editor import Editor
from compress.methods.edits import Resize
from compress.methods.method import CommonOptions, Method, Settings
from compress.models.tcpd import SIDE_STEP
from compress.outputs import leaves

SEARCHED_SCALES = (0.875, 0.75, 0.625, 0.5)


class ResizeOptions(CommonOptions):
    scale: float = Field(default=0.75, gt=0, lt=1)  # of each side of the input


def _scaled(side: int, scale: float) -> int:
    """Sides that strides divide waste no work on borders."""
    step = 8 if side >= 64 else 2
    return min(side, max(step, step * round(side * scale / step)))


def detector_size(size: Size, scale: float) -> Size:
    """Rounded up, so that a letterboxed frame shrinks by no more than `scale`."""
    height, width = (SIDE_STEP * math.ceil(side * scale / SIDE_STEP) for side in size)
    return height, width


def _detects(editor: Editor) -> bool:
    return card_of(editor.model).task == "detect"


def _smaller_size(editor: Editor, scale: float) -> Size:
    *others, height, width = editor.example.shape
    size = _scaled(height, scale), _scaled(width, scale)
    if _detects(editor):
        size = detector_size((height, width), scale)
    if size == (height, width):
        raise UserError(f"A scale of {scale:g} leaves the input at {height}×{width}. Lower --scale.")
    if _detects(editor):
        return size
    with evaluating(editor.model):
        before, after = (
            [leaf.shape for leaf in leaves(check_runs(editor.model, editor.example.new_zeros(*others, *sides)))]
            for sides in ((height, width), size)
        )
    if before != after:
        raise UserError(
            "This model's outputs change their shape with its input, so resizing would change what they mean. "
            "Try --method prune, or train it at a smaller --size."
        )
    return size


def _resize(editor: Editor, options: ResizeOptions) -> None:
    height, width = editor.example.shape[-2:]
    size = _smaller_size(editor, options.scale)
    editor.apply(Resize(before=(height, width), after=size, reduces=not _detects(editor)))
    if _detects(editor):  # only training teaches it the new sizes of its objects
        editor.lineage = {}
        return
    # Maps of two sizes have no positions in common. So each BatchNorm restores the moments of its output, and only
    # the layers after a global pooling are refitted.
    pooled = {op.layer for op in pooled_ops(editor.graph) if op.macs}
    norms = (op for op in editor.graph.ops if op.kind == "norm" and len(op.shape) == 4 and editor.graph.editable(op))
    editor.lineage = {layer: origin for layer, origin in editor.lineage.items() if layer in pooled}
    editor.lineage |= {op.layer: (op.layer, torch.arange(op.channels)) for op in norms}


def _candidates(editor: Editor) -> dict[str, list[Settings]]:
    """A detector's sizes cannot be judged before training, so the search tries those apart."""
    by_size: dict[Size, Settings] = {}
    for scale in () if _detects(editor) else SEARCHED_SCALES:
        with contextlib.suppress(UserError):
            by_size[_smaller_size(editor, scale)] = {"scale": scale}
    return {"": list(by_size.values())}


RESIZE = Method(_resize, ResizeOptions, _candidates)
