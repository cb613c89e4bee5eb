"""The changes that can be made to a model. Methods make theirs through here, and loading a folder replays them.

A kind of edit is a subclass of `Edit`, with its own name in the field `edit` and its own `apply`.
"""

from torch import nn

from compress.card import Edit, card_of, update_card
from compress.methods.edits.grey import Grey
from compress.methods.edits.materialise import Materialise
from compress.methods.edits.remove import Remove
from compress.methods.edits.replace import Replace
from compress.methods.edits.resize import Resize
from compress.methods.edits.select import Select, SelectTensors, SetWidths

__all__ = ["Grey", "Materialise", "Remove", "Replace", "Resize", "Select", "SelectTensors", "SetWidths", "apply"]


def apply(model: nn.Module, edit: Edit) -> nn.Module:
    """Change `model` in place, record the edit on its card, and return the layer as the edit leaves it."""
    edit.apply(model)
    update_card(model, edits=(*card_of(model).edits, edit))
    return model.get_submodule(edit.layer)
