"""What a model's outputs are called."""

from torch import nn

from compress.card import card_of, example_for
from compress.models import IMAGENET_CLASSES
from compress.tasks.head import class_count


def class_names(model: nn.Module) -> list[str]:
    """Those that it was trained on here, or ImageNet's, or else their numbers."""
    card = card_of(model)
    if card.class_names:
        return list(card.class_names)
    count = class_count(model, example_for(model))
    if count == IMAGENET_CLASSES and card.source and card.source.pretrained:
        from torchvision.models import MobileNet_V2_Weights

        return MobileNet_V2_Weights.DEFAULT.meta["categories"]
    return list(map(str, range(count)))
