"""Narrowing the streams between ShuffleNet's blocks."""

import copy

import pytest
import torch
import torchvision
from torch import nn

import compress
from compress.blocks.layers import ConvUnit
from compress.card import card_of
from compress.methods.editor import Editor
from compress.methods.plan import Plan, Step, apply_plan, candidates
from compress.methods.rerouting import _matched
from tests.helpers import Shuffled, classifier, error
from tests.weights import lively

X = torch.randn(64, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def stage(width, blocks=4, kind=Shuffled):
    return lively(
        classifier(ConvUnit(3, width, 3, 2, act="relu"), *(kind(width) for _ in range(blocks)), width=width), X
    )


def pruned(model, shares, images=None):
    steps = [Step(layer=layer, method="prune", keep=keep) for layer, keep in shares.items()]
    return apply_plan(model, Plan(steps=steps), X[:1], images)


def silenced(model, small):
    """`model`, in which the filters that `small` has lost give zeros."""
    model = copy.deepcopy(model)
    for edit in card_of(small).edits:
        if isinstance(norm := model.get_submodule(edit.layer), nn.BatchNorm2d):
            gone = sorted(set(range(norm.num_features)) - set(edit.outputs))
            norm.weight.data[gone] = norm.bias.data[gone] = 0
    return model


class Twice(nn.Module):
    """A layer that reads a stream on both sides of other channels."""

    def __init__(self):
        super().__init__()
        self.stream, self.other = stage(96)[:-3], ConvUnit(3, 32, 3, 2, act="relu")
        self.head = classifier(width=224)

    def forward(self, x):
        stream = self.stream(x)
        return self.head(torch.cat([stream, self.other(x), stream], dim=1))


@pytest.mark.parametrize(
    ("build", "shares", "width"),
    [
        (lambda: stage(96), {"0.conv": 2 / 3}, 64),
        (lambda: stage(96), {"0.conv": 1 / 3, "2.branch.0.conv": 0.5}, 32),
        (lambda: lively(Twice(), X), {"stream.0.conv": 2 / 3, "other.conv": 0.5}, 144),
    ],
)
def test_the_channels_that_stay_compute_what_they_did(build, shares, width):
    small = pruned(model := build(), shares)
    assert [*small.modules()][-1].in_features == width
    assert error(small(X), silenced(model, small)(X)) < 1e-5 < error(small(X), model(X))


def test_each_route_keeps_its_most_important_channels():
    model = stage(96)
    dead = list(range(48, 96, 2))  # half of those that the first block reads
    model[0].norm.bias.data[dead] = -100
    edits = card_of(pruned(model, {"0.conv": 0.5}, X)).edits
    assert not set(dead) & set(next(edit.outputs for edit in edits if edit.layer == "0.conv"))


def test_routes_that_the_wide_model_lacks_use_no_channel_twice_and_are_refitted():
    model = stage(116, blocks=7)
    rough, refitted = (pruned(model, {"0.conv": 0.7}, images) for images in (None, X))
    assert refitted[-1].in_features == 80
    assert error(refitted(X), model(X)) < 0.5 * error(rough(X), model(X))


def test_a_route_through_a_stop_that_none_offers_has_no_match():
    assert _matched([{(1, 0): 0, (2, 0): 0}], [{(1, 0): 5}]) is None


def test_a_stream_stays_if_its_width_is_in_the_code():
    class Fixed(Shuffled):
        def forward(self, x):
            return super().forward(x).view(-1, 116, 16, 16)

    small = pruned(stage(116, kind=Fixed), {"0.conv": 0.5, "1.branch.0.conv": 0.5})
    assert (small[-1].in_features, small[1].branch[0].conv.out_channels) == (116, 32)


def test_shufflenet_offers_its_stages_apart_and_tcpd_all_three_as_one():
    def streams(model):
        editor = Editor(model.eval(), X[:1])
        offered = {step.layer for step in candidates(editor) if step.method == "prune"}
        return [stream.width for layer, stream in editor.streams.items() if layer in offered]

    assert streams(torchvision.models.shufflenet_v2_x1_0()) == [58, 116]  # the last falls into enough bundles
    assert streams(compress.create("tcpd", 2, 32)) == [58]


def test_a_narrowed_tcpd_opens_from_its_folder():
    model = lively(compress.create("tcpd", 2, 32), X)
    small = compress.swap(model, "prune", X[:1], calibration=[X], keep=0.55)
    assert [len(features[0]) for features in small.backbone(X)] == [16, 64, 128, 256]
    compress.save(small, "small")
    assert compress.load("small")(X).equal(small(X))
