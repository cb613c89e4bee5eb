from pathlib import Path

import pytest
import torch

import compress
from compress.card import card_of, preprocess_of

FILE = """
import torch
from torch import nn

def layers(*stem):
    return nn.Sequential(*stem, nn.Conv2d(8, 8, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2))

def grey():
    return layers(nn.Conv2d(1, 8, 3))

def normalised_grey():
    return layers(nn.BatchNorm2d(1), nn.Conv2d(1, 8, 3))

def unshuffled():
    return layers(nn.PixelUnshuffle(2), nn.Conv2d(12, 8, 3))

def lazy():
    return nn.Sequential(nn.LazyConv2d(8, 3))

def seeded():
    torch.manual_seed(0)
    return grey()

def loaded():
    model = seeded()
    model.load_state_dict(torch.load("w.pt"))
    return model

def new_head():
    model = grey()
    model.load_state_dict(torch.load("w.pt"))
    model[-1] = nn.Linear(8, 5)
    return model
"""


@pytest.fixture(autouse=True)
def _file():
    Path("net.py").write_text(FILE)


@pytest.mark.parametrize(("factory", "channels"), [("grey", 1), ("normalised_grey", 1), ("unshuffled", 3)])
def test_the_channels_are_found(factory, channels):
    assert preprocess_of(compress.create(f"net.py:{factory}", size=16)).channels == channels


def test_weights_that_the_factory_loads_count_as_trained():
    torch.save(compress.create("net.py:grey", size=16).state_dict(), "w.pt")
    wanted = {"grey": "none", "lazy": "none", "seeded": "none", "loaded": "all", "new_head": "backbone"}
    assert {name: card_of(compress.create(f"net.py:{name}", size=16)).trained for name in wanted} == wanted
