"""For an RGB network on grey images, such as thermal frames: its first layer reads one of three equal colours."""

import torch
from torch import nn

from compress.card import preprocess_of
from compress.errors import UserError
from compress.graph.ops import Op, convolutions_of
from compress.methods.editor import Editor
from compress.methods.edits.grey import GREEN, Grey
from compress.methods.method import CommonOptions, Method, Settings
from compress.methods.refit import add_intercept

COLOURS = 3
LEAST_CORRELATION = 0.9999  # between the colours of images that count as grey


def _stem(editor: Editor) -> Op | None:
    """The plain convolution that reads the image, perhaps after padding."""
    image = editor.graph.ops[0]
    for op, colours in convolutions_of(image):
        is_plain = isinstance(op.module, nn.Conv2d) and editor.graph.editable(op) and op.attrs["groups"] == 1
        if is_plain and image.channels == COLOURS and colours == list(range(COLOURS)):
            return op
    return None


def _grey(editor: Editor, options: CommonOptions) -> None:
    """Once normalised, each colour of a grey image is a multiple of green, plus a constant."""
    if not (stem := _stem(editor)):
        raise UserError("grey needs a model whose first convolution reads the three colours of its input directly.")
    weight, preprocess = stem.attrs["weight"], preprocess_of(editor.model)
    mean, deviation = (weight.new_tensor(each)[:, None, None] for each in (preprocess.mean, preprocess.std))
    intercept = (weight * (mean[GREEN] - mean) / deviation).sum(dim=(1, 2, 3))
    add_intercept(stem.module, editor.graph.follower(stem, "norm"), intercept)
    weight[:, GREEN] = (weight * deviation[GREEN] / deviation).sum(dim=1)
    editor.apply(Grey(layer=stem.layer))


def _candidates(editor: Editor) -> dict[str, list[Settings]]:
    if editor.images is None or not (stem := _stem(editor)):
        return {}
    pixels = editor.images[..., ::4, ::4].transpose(0, 1).flatten(1).double()
    return {stem.layer: [{}]} if torch.corrcoef(pixels).min() >= LEAST_CORRELATION else {}


GREY = Method(_grey, CommonOptions, _candidates)
