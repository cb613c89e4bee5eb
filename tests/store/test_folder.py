import json
from pathlib import Path

import pytest
import torch
from torch import nn

import compress
from compress.card import card_of, preprocess_of
from compress.methods import reinitialised
from compress.outputs import map_leaves
from compress.workflows.network import Network
from tests.helpers import TINY

VERSION_1 = Path(__file__).parents[1] / "fixtures/version-1"


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Conv2d(8, 16, 1), nn.BatchNorm2d(16), nn.ReLU())
        self.mask, self.head = nn.Conv2d(16, 1, 1), nn.Linear(16, 3)

    def forward(self, x):
        x = self.body(x)
        return {"scores": self.head(x.mean((2, 3)).view(len(x), -1)), "maps": [self.mask(x), (x, None)]}


class Branching(Own):
    def forward(self, x):
        return self.body(x if x.mean() < 5 else -x)


def edit_card(path, change):
    card = json.loads(Path(path, "model.json").read_text())
    change(card)
    Path(path, "model.json").write_text(json.dumps(card))


def test_an_own_module_opens_without_its_code():
    base, x = Own().eval(), torch.randn(3, 1, 12, 10)
    small = compress.swap(base, "ghost", x[:1], layers="body.2")
    compress.save(small, "m", mean=0.3, std=0.2, example=x)
    opened = compress.load("m")
    assert (card_of(opened).trained, preprocess_of(opened).mean, opened.unsupported) == ("all", (0.3,), None)
    assert preprocess_of(small).mean != (0.3,)
    assert map_leaves(torch.Tensor.size, opened(x)) == map_leaves(torch.Tensor.size, small(x))
    for images in (x, torch.randn(1, 1, 7, 19)):
        torch.testing.assert_close(opened(images), small(images))
    torch.testing.assert_close(compress.load("m", base=base)(x), small(x), rtol=0, atol=0)
    compress.save(opened, "again")
    torch.testing.assert_close(compress.load("again")(x), small(x))


def test_a_module_that_was_never_swapped_is_saved_for_a_size_that_it_takes():
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(2 * 26 * 26, 1))
    compress.save(model, "m", class_names=["no", "yes"])
    opened, x = compress.load("m"), torch.randn(2, 1, 28, 28)
    assert (preprocess_of(opened).size, card_of(opened).class_names) == ((28, 28), ("no", "yes"))
    torch.testing.assert_close(opened(x), model(x))
    with pytest.raises(compress.UserError, match="3 names"):
        compress.save(model, "other", class_names=["a", "b", "c"])


def test_a_module_without_a_fixed_graph_is_saved_all_the_same():
    model, x = Branching().eval(), torch.full((1, 1, 8, 8), 9.0)
    compress.save(model, "m", example=x)
    with pytest.raises(compress.UserError, match="base=module"):
        compress.load("m")
    assert compress.load("m", base=Branching())(x).equal(model(x))


def test_a_zoo_network_that_was_changed_by_hand_opens_as_it_was_saved():
    model, x = compress.create("torchvision:squeezenet1_1", 2, 32), torch.randn(1, 3, 32, 32)
    model.classifier[2] = nn.Sigmoid()
    compress.save(model, "m")
    torch.testing.assert_close(compress.load("m")(x), model(x))


def test_a_folder_loaded_onto_a_base_cannot_get_its_source_run():
    Path("theirs.py").write_text("open('ran', 'w')")
    compress.save(base := compress.create(TINY), "m")
    edit_card("m", lambda card: card["source"].update(name="theirs.py:make"))
    model = compress.load("m", base=base)
    compress.save(reinitialised(model), "again")
    compress.load("again", trust_code=True)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("part", "changes", "message"),
    [
        ("preprocess", {"crop": 0}, "crop"),
        ("preprocess", {"size": [16, 10**6]}, "size"),
        ("preprocess", {"interpolation": "*/ #error"}, "interpolation"),
        ("preprocess", {"mean": [0, float("nan"), 0]}, "finite"),
        ("preprocess", {"std": [1, 1]}, "std has 2"),
        ("source", {"name": "timm:test_resnet.nope"}, "no weights"),
        ("source", {"name": "timm:hf-hub:someone/net"}, "no model"),
        ("source", {"name": "timm:local-dir:."}, "no model"),
        ("source", {"name": "../elsewhere.onnx"}, "base=module"),
        ("source", {"classes": 10**9}, "classes"),
        (None, {"class_names": ["x", "x"]}, "two classes are named"),
        (None, {"class_names": ["x", " "]}, "needs a name"),
        (None, {"class_names": ["x", "y", "z"]}, "3 names"),
        (None, {"methods": ["../x"]}, "methods"),
        (None, {"version": 99}, "version 99"),
    ],
)
def test_a_card_is_checked_when_it_is_read(part, changes, message):
    compress.save(compress.create("timm:test_resnet", 2, 16), "m")
    edit_card("m", lambda card: (card[part] if part else card).update(changes))
    with pytest.raises(compress.UserError, match=message):
        compress.load("m")


def test_a_small_folder_cannot_ask_for_a_huge_network():
    compress.save(compress.create("timm:test_resnet", 2, 16), "m")
    edit_card("m", lambda card: card["source"].update(name="torchvision:mobilenet_v2", classes=200_000))
    with pytest.raises(compress.UserError, match="far larger"):
        compress.load("m")


def test_a_version_1_folder_keeps_its_preprocessing():
    preprocess = preprocess_of(compress.load(VERSION_1 / "l1"))
    assert (preprocess.stretch, preprocess.resize) == ("min-max", "fit")


def test_opening_a_model_leaves_the_random_numbers_alone():
    before = torch.get_rng_state()
    first, same, other = (Network(model=TINY).open(seed=seed)[0].state_dict() for seed in (1, 1, 2))
    assert torch.get_rng_state().equal(before)
    torch.testing.assert_close(first, same)
    assert not all(first[key].equal(other[key]) for key in first)
