"""resize, drop and prune."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import compress
from compress.blocks.layers import ConvUnit
from compress.card import card_of, example_for
from compress.graph.residuals import find_residuals
from compress.graph.trace import trace
from compress.methods.editor import Editor
from compress.methods.edits import Replace
from compress.methods.plan import Plan, Step, apply_plan
from compress.methods.prune import Evidence
from tests.helpers import Residual, classifier, error, mixed
from tests.weights import lively

X = torch.randn(96, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def test_a_resized_model_records_its_size_and_still_takes_the_former_one():
    small = compress.swap(lively(mixed(), X), "resize", X[:1], calibration=[X])
    compress.save(small, "small")
    for model in (small, compress.load("small", base=mixed())):
        assert card_of(model).preprocess.size == (12, 12)
        assert model(X).equal(small(F.interpolate(X, (12, 12), mode="bilinear")))


@pytest.mark.parametrize("name", ["map", "flat"])
def test_resize_refuses_outputs_or_layers_that_depend_on_the_size(name):
    flat = nn.Sequential(ConvUnit(3, 4), nn.Flatten(), nn.Linear(4 * 128 * 128, 2))
    model = ConvUnit(3, 4) if name == "map" else flat
    with pytest.raises(compress.UserError, match="what they mean" if name == "map" else "96×96"):
        compress.swap(model, "resize", torch.zeros(1, 3, 128, 128))


def test_a_resized_detector_keeps_whole_strides_and_never_reduces_a_batch():
    model, x = compress.create("tcpd", 2, (128, 160)).eval(), torch.randn(1, 3, 128, 160)
    compress.save(compress.swap(model, "resize", x, calibration=[x]), "small")
    small = compress.load("small")
    assert card_of(small).preprocess.size == (96, 128)
    torch.testing.assert_close(small(x), model(x))


def test_residual_blocks_are_found_in_each_usual_form():
    assert [block.name for block in find_residuals(trace(mixed(), X[:1]))] == ["1", "2", "4.branch", "5.branch"]
    found = find_residuals(trace(torchvision.models.resnet18(), X[:1]))
    assert [block.name for block in found] == ["layer1.0", "layer1.1", "layer2.1", "layer3.1", "layer4.1"]


def test_drop_takes_the_block_that_does_least():
    model = lively(mixed(), X)
    for tensor in model[2].project.norm.parameters():
        tensor.data *= 1e-4
    small = compress.swap(model, "drop", X[:1], calibration=[X], blocks=0.25)
    assert [edit.layer for edit in card_of(small).edits] == ["2"] and error(small(X), model(X)) < 1e-2
    with pytest.raises(compress.UserError, match="no residual block"):
        compress.swap(classifier(ConvUnit(3, 8), width=8), "drop", X[:1])


def test_the_layer_before_a_removed_block_takes_over_what_it_added():
    """The block is linear and pointwise, so the stream that leaves it can be rebuilt exactly."""
    block = Residual(8, 8)
    block.expand.act = block.depthwise = nn.Identity()
    model = lively(nn.Sequential(ConvUnit(3, 8), block).eval(), X)
    bare, refitted = (compress.swap(model, "drop", X[:1], calibration=images) for images in (None, [X]))
    assert error(refitted(X), model(X)) < 0.03 < 0.2 < error(bare(X), model(X))


def test_elimination_equals_refitting_without_each_channel_in_turn():
    model = classifier(ConvUnit(3, 6, 3, act="relu"), nn.Conv2d(6, 4, 1), width=4)
    evidence = Evidence.gather(Editor(model, X[:1], images=X))
    x = model[0](X).detach().permute(0, 2, 3, 1).reshape(-1, 6).double().numpy()
    x = x - x.mean(axis=0)
    y, left, order = x @ model[1].weight.detach().flatten(1).T.numpy(), set(range(6)), []
    while len(left) > 1:
        order.append(min(left, key=lambda gone: np.linalg.lstsq(x[:, list(left - {gone})], y)[1].sum()))
        left.remove(order[-1])
    assert evidence.importance["0.conv"].argsort().tolist() == [*order, *left]


def test_prune_keeps_one_of_each_twin_where_l1_keeps_the_larger_filters():
    model = classifier(ConvUnit(3, 16, 3, act="relu"), ConvUnit(16, 4), width=4)
    weight = model[0].conv.weight.data
    weight[:4] *= 3
    weight[8:] = weight[:8]
    plan = Plan(steps=[Step(layer="0.conv", method="prune", keep=0.5)])
    pruned = apply_plan(model, plan, X[:1], X)
    by_norm = compress.swap(model, "l1", X[:1], calibration=[X], keep=0.5, layers="all")
    assert pruned[0].conv.out_channels == by_norm[0].conv.out_channels == 8
    assert error(pruned[:2](X), model[:2](X)) < 0.02
    assert sorted(channel % 8 for channel in card_of(by_norm).edits[0].outputs) == [0, 0, 1, 1, 2, 2, 3, 3]


@pytest.mark.parametrize("refitted", [False, True])
def test_a_constant_channel_is_made_up_for_once(refitted):
    model = classifier(ConvUnit(3, 16, 3), ConvUnit(16, 4), width=4)
    model[0].norm.weight.data[8:], model[0].norm.bias.data[8:] = 0, 3
    plan = Plan(steps=[Step(layer="0.conv", method="prune", keep=0.5)])
    pruned = apply_plan(model, plan, X[:1], X if refitted else None, Evidence.gather(Editor(model, X[:1], images=X)))
    assert pruned[0].conv.out_channels == 8 and error(pruned[:2](X), model[:2](X)) < 1e-3


def test_prune_reaches_beyond_the_backbone():
    model = compress.create("tcpd", 2, 64)
    x = example_for(model, 4)
    small = compress.swap(model, "prune", x[:1], calibration=[x], keep=0.5)
    assert small.fuse[0].branch[0].conv.out_channels == 112 and small(x).shape == model(x).shape


def test_a_stored_eps_of_null_means_no_batch_norm():
    model = nn.Sequential(nn.Conv2d(8, 8, 1))
    Replace(layer="0", absorbed=(), block="ghost", arguments={"inputs": 8, "outputs": 8, "eps": None}).apply(model)
    assert set(model[0].main.state_dict()) == {"conv.weight", "conv.bias"}


def test_a_swap_works_under_inference_mode():
    model = lively(mixed(), X)
    wanted = compress.swap(model, "drop", X[:1], calibration=[X])
    with torch.inference_mode():
        assert compress.swap(model, "drop", X[:1].clone(), calibration=[X.clone()])(X).equal(wanted(X))
