"""A first layer that reads one colour."""

import pytest
import torch
from torch import nn

import compress
from compress.blocks.layers import ConvUnit
from compress.card import default_preprocess
from compress.methods.editor import Editor
from compress.methods.plan import Plan, Step, apply_plan, candidates
from tests.helpers import classifier, error
from tests.weights import lively

IMAGENET = default_preprocess((16, 16), 3)
PIXELS = torch.rand(64, 3, 16, 16, generator=torch.Generator().manual_seed(0))
GREY = (PIXELS[:, :1] - torch.tensor(IMAGENET.mean)[:, None, None]) / torch.tensor(IMAGENET.std)[:, None, None]


def unpadded(*stem):
    return lively(classifier(*stem, nn.ReLU(), ConvUnit(16, 8, act="relu"), width=8), GREY)


@pytest.mark.parametrize("stem", [[nn.Conv2d(3, 16, 3)], [nn.Conv2d(3, 16, 3, bias=False), nn.BatchNorm2d(16)]])
def test_grey_images_give_the_same_outputs_for_a_third_of_the_first_layer(stem):
    model = unpadded(*stem)
    small = compress.swap(model, "grey", GREY[:1])
    assert compress.count(model, GREY[:1]).macs - compress.count(small, GREY[:1]).macs == 2 * 9 * 16 * 14 * 14
    compress.save(small, "small")
    for each in (small, compress.load("small"), compress.load("small", base=model)):
        torch.testing.assert_close(each(GREY), model(GREY), atol=1e-4, rtol=1e-4)


def test_the_refit_finds_a_normalisation_that_the_model_does_not_state():
    images = PIXELS[:, :1] * torch.tensor([3.0, 1, 2])[:, None, None] - 1
    model = lively(classifier(nn.Conv2d(3, 8, 3), nn.ReLU(), width=8), images)
    bare, refitted = (compress.swap(model, "grey", images[:1], calibration=each) for each in (None, [images]))
    assert error(refitted(images), model(images)) < 0.1 * error(bare(images), model(images))


def test_a_plan_may_narrow_the_same_layer():
    steps = [Step(layer="0", method="grey"), Step(layer="0", method="prune", keep=0.5)]
    small = apply_plan(unpadded(nn.Conv2d(3, 16, 3)), Plan(steps=steps), GREY[:1], GREY)
    assert small[0].weight.shape == (8, 1, 3, 3)


@pytest.mark.parametrize(("images", "offered"), [(GREY, True), (PIXELS, False), (torch.cat([GREY, PIXELS[:1]]), False)])
def test_the_search_is_offered_it_only_if_all_images_are_grey(images, offered):
    editor = Editor(unpadded(nn.Conv2d(3, 16, 3)), images[:1], images=images)
    assert ("grey" in {step.method for step in candidates(editor)}) == offered


def test_a_model_without_three_colours_is_refused():
    with pytest.raises(compress.UserError, match="three colours"):
        compress.swap(classifier(ConvUnit(1, 8), width=8), "grey", GREY[:1, :1])


def test_a_stem_that_reads_the_colours_in_another_order_is_refused():
    stem = nn.Conv2d(3, 16, 3)
    stem.register_forward_pre_hook(lambda _, inputs: inputs[0][:, [2, 1, 0]])
    with pytest.raises(compress.UserError, match="three colours"):
        compress.swap(unpadded(stem), "grey", GREY[:1])


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino", "litert", "native"])
def test_every_runtime_runs_it(runtime):
    if runtime not in compress.runtimes.default_peers():
        pytest.skip(f"{runtime} is not installed")
    small = compress.swap(unpadded(nn.Conv2d(3, 16, 3, 2, 1)), "grey", GREY[:1])
    assert error(compress.compile(small, GREY[:1], runtime)(GREY[:1]), small(GREY[:1])) < 1e-4
