from types import SimpleNamespace

import pytest
from torch import nn
from torchvision.models import MobileNet_V2_Weights

import compress
from compress.card import Card, Preprocess, Source, card_of, set_card
from compress.workflows.network import name_classes


def classifier(outputs, **card):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, outputs))
    set_card(model, Card(preprocess=Preprocess(size=(4, 4)), trained="all", **card))
    return model


def dataset(*classes):
    return SimpleNamespace(name="pets", task="classify", classes=list(classes))


@pytest.mark.parametrize("outputs", [1, 2])
def test_the_order_that_is_assumed_for_unnamed_outputs_is_stated(outputs, capsys):
    name_classes(model := classifier(outputs), dataset("cat", "dog"), retrain=False)
    assert card_of(model).class_names == ("cat", "dog")
    assert "order: cat, dog" in capsys.readouterr().err


def test_names_on_record_keep_their_order():
    name_classes(model := classifier(3, class_names=("1", "10", "2")), dataset("1", "2", "10"), retrain=True)
    assert (card_of(model).class_names, card_of(model).trained) == (("1", "10", "2"), "all")


def test_imagenets_output_layer_stands_only_for_imagenets_classes():
    source, names = Source(name="mobilenet-v2", pretrained=True), MobileNet_V2_Weights.DEFAULT.meta["categories"]
    name_classes(model := classifier(1000, source=source), dataset(*sorted(names)), retrain=False)
    assert card_of(model).class_names[:2] == ("tench", "goldfish")
    model, others = classifier(1000, source=source), dataset(*(f"part {number}" for number in range(1000)))
    with pytest.raises(compress.UserError, match="other ones"):
        name_classes(model, others, retrain=False)
    name_classes(model, others, retrain=True)
    assert card_of(model).trained == "backbone"
