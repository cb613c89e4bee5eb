"""What a model's outputs are called."""

from torch import nn

from compress.card import card_of, example_for
from compress.methods.head import class_count


def class_names(model: nn.Module) -> list[str]:
    """Those that it was trained on here, or else their numbers."""
    return list(card_of(model).class_names or map(str, range(class_count(model, example_for(model)))))
