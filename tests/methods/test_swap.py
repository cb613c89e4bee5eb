import copy
from importlib import import_module

import pytest
import timm
import torch
from torch import nn

import compress
from compress.blocks import Ghost
from compress.blocks.layers import ConvUnit
from compress.card import card_of
from compress.methods import METHODS, PAPER_METHODS, Options, apply_method
from compress.methods.editor import Editor
from compress.methods.plan import Plan, Step, apply_plan, candidates
from compress.tasks import recipe_for
from compress.training.optimiser import build_optimiser
from tests.helpers import Residual, classifier, error, mixed
from tests.weights import lively

X = torch.randn(2, 3, 17, 20, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    "methods", [*PAPER_METHODS, "prune", "drop", "resize", "resize drop prune", "ghost-pe ghost-pc", "ghost-pe l1"]
)
def test_a_swap_is_cheaper_leaves_its_argument_and_reloads(methods):
    model = small = lively(mixed(), X)
    before = copy.deepcopy(model.state_dict())
    for method in methods.split():
        larger, small = small, compress.swap(small, method, X, **{"macs": 0.8} if METHODS[method].budgeted else {})
        assert compress.count(small, X).macs < compress.count(larger, X).macs
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    compress.save(small, "small")
    assert compress.load("small", base=mixed())(X).equal(small(X))


@pytest.mark.parametrize("methods", ["ghost", "ghost-pe", "ghost-pc", "ghost-pe ghost-pc"])
def test_inheritance_keeps_the_channel_order(methods):
    """Where every filter has a twin, half of them hold all there is, so any change in output is a misplaced channel."""
    model = mixed()
    for unit in model.modules():
        if isinstance(unit, ConvUnit) and unit.conv.kernel_size == (1, 1):
            weight = unit.conv.weight.data
            order, half = torch.randperm(len(weight)), len(weight) // 2
            weight[order[:half]] = 0.9999 * weight[order[half : 2 * half]]
            weight *= 2
            if len(weight) % 2:  # the odd one has no twin, so it must be strong enough to be kept
                weight[order[-1]] *= 3
            ranked = weight.abs().sum((1, 2, 3))
            weight[order[: 2 * half]] *= (ranked.mean() / ranked[order[half : 2 * half]]).repeat(2).view(-1, 1, 1, 1)
    small = model
    for method in methods.split():
        small = compress.swap(small, method, X, layers="all" if " " not in methods else "auto")
    assert error(small[:-3](X), model[:-3](X)) < (0.1 if "pc" in methods else 0.01)


@pytest.mark.parametrize("method", ["ghost", "ghost-pe", "ghost-pc", "micro", "l1"])
def test_refitting_brings_the_outputs_closer(method):
    model, images = lively(mixed(), X), torch.randn(64, *X.shape[1:])
    plain, fitted = (compress.swap(model, method, X, calibration=data) for data in (None, [images]))
    assert (fitted(X) - model(X)).norm() < 0.7 * (plain(X) - model(X)).norm()


def test_a_residual_branch_makes_up_for_its_shortcut():
    layers = ConvUnit(3, 16, 3, 2, act="relu"), Residual(16, 64), Residual(16, 256)
    model, images = lively(classifier(*layers, width=16), X), torch.randn(128, *X.shape[1:])
    small = compress.swap(model, "l1", X, layers="1.expand.conv", keep=0.25, calibration=[images])
    unseen = torch.randn_like(images)
    before, after = (small[:end](unseen) - model[:end](unseen) for end in (2, 3))
    assert ((after - before) * before).sum() < -0.05 * before.square().sum()


def test_stand_in_channels_keep_the_moments_of_those_they_replace():
    model, images = lively(mixed(), X), torch.randn(64, *X.shape[1:])
    small = compress.swap(model, "ghost-pe", X, layers="1.expand.conv", calibration=[images])
    normal = [net[1].depthwise.norm(net[1].depthwise.conv(net[1].expand(net[0](images)))) for net in (model, small)]
    for moment in (torch.mean, torch.std):
        wanted, found = (moment(x, dim=(0, 2, 3)).sort().values for x in normal)
        torch.testing.assert_close(found, wanted, rtol=0.02, atol=0.02)


def test_a_plan_is_refitted_through_all_its_steps():
    model, images = lively(mixed(), X), torch.randn(64, *X.shape[1:])
    steps = [("1.expand.conv", "ghost-pe", None), ("2.expand.conv", "l1", 0.5), ("2.project.conv", "ghost-pc", None)]
    plan = Plan(steps=[Step(layer=layer, method=method, keep=keep) for layer, method, keep in steps])
    plain, fitted = (apply_plan(model, plan, X, data) for data in (None, images))
    assert fitted[2].expand.conv.out_channels == 32 and isinstance(fitted[1].expand.conv, Ghost)
    assert (fitted(X) - model(X)).norm() < 0.7 * (plain(X) - model(X)).norm()


def test_hidden_activations_strides_and_biases_are_kept():
    layers = nn.Conv2d(3, 8, 1, stride=2), timm.layers.BatchNormAct2d(8, act_layer=nn.SiLU), nn.Conv2d(8, 4, 1)
    model = lively(classifier(*layers, width=4), X)
    small = compress.swap(model, "ghost", X, layers="all")
    assert (type(small[0].main.act), type(small[2].main.act)) == (nn.SiLU, nn.Identity)
    kept = small[0].main(X)[:, :, None] - model[:2](X)[:, None]
    assert kept.abs().amax((0, 3, 4)).amin(1).max() < 1e-5  # each is one of the original's channels


def test_what_cannot_be_swapped_is_skipped_with_a_reason():
    model = nn.Sequential(*mixed()[:-3], nn.Conv2d(58, 1, 1))
    skipped = apply_method(model, "micro", X, Options(layers="all")).skipped
    assert skipped["6"] == "an output head" and "not divisible" in skipped["4.branch.0.conv"]


def test_only_the_detectors_backbone_is_swapped_by_default():
    model, x = compress.create("tcpd-compressed", 2, 32), torch.randn(1, 3, 32, 32)
    assert all(edit.layer.startswith("backbone.") for edit in card_of(compress.swap(model, "ghost-pe", x)).edits)


@pytest.mark.parametrize("method", ["ghost", "ghost-pe", "ghost-pc"])
def test_first_gradients_are_of_the_baselines_order_and_lone_weights_never_decay(method):
    def largest_gradient(model):
        nn.functional.cross_entropy(model.train()(torch.randn(16, 3, 16, 16)), torch.arange(16) % 5).backward()
        return max(parameter.grad.abs().max() for parameter in model.parameters())

    small = compress.swap(mixed(), method, X, from_scratch=True)
    assert largest_gradient(small) < 10 * largest_gradient(mixed())
    decayed = set(build_optimiser(small, recipe_for("classify", "paper")).param_groups[0]["params"])
    blocks = [block for block in small.modules() if isinstance(block, Ghost)]
    assert all(block.cheap.conv.weight not in decayed and block.main.conv.weight in decayed for block in blocks)


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("ghostpe", {}, "Did you mean 'ghost-pe'"),
        ("ghost", {"layers": "nothing.*"}, "matches no pointwise unit"),
        ("ghost", {"macs": 0.5}, "applies to l1, prune and width"),
        ("l1", {"macs": 0.001}, "cannot go below"),
        ("l1", {"mac": 0.5}, "Did you mean 'macs'"),
    ],
)
def test_mistakes_are_named(method, options, message):
    with pytest.raises(compress.UserError, match=message):
        compress.swap(mixed(), method, X, **options)


def test_a_model_without_pointwise_units_says_so():
    with pytest.raises(compress.UserError, match="no pointwise units"):
        compress.swap(classifier(nn.Conv2d(3, 8, 3), width=8), "ghost-pe", X)


@torch.no_grad()
def test_without_batchnorm_a_gate_cannot_square_the_map():
    layers = [layer for _ in range(6) for layer in (nn.Conv2d(16, 16, 1), nn.ReLU())]
    model, x = nn.Sequential(*layers, nn.Conv2d(16, 2, 3)).eval(), 1e5 * torch.rand(2, 16, 4, 4)
    small = compress.swap(model, "ghost-pe", x)
    before = small(x)
    for block in small[:-1:2]:
        block.gate.weight += 0.002  # one step of AdamW
    assert error(small(x), before) < 0.05


def test_with_batchnorm_the_gate_is_the_papers():
    assert not any(
        block.bounded for block in compress.swap(mixed(), "ghost-pe", X).modules() if isinstance(block, Ghost)
    )


def test_width_gives_each_block_its_own_start():
    small = compress.swap(lively(compress.swap(mixed(), "ghost-pe", X), X), "width", X, macs=0.7)
    blocks = [block for block in small.modules() if isinstance(block, Ghost)]
    assert blocks and all((block.cheap.conv.weight == 1).all() and not block.gate.weight.any() for block in blocks)


@pytest.mark.parametrize(("method", "options"), [("ghost", {}), ("l1", {"macs": 0.3})])
def test_a_refit_takes_no_more_images_than_its_largest_map_allows(monkeypatch, method, options):
    model, batches = classifier(ConvUnit(3, 32, act="relu"), width=32), []
    model.register_forward_pre_hook(lambda _, args: batches.append(len(args[0])))
    monkeypatch.setattr(import_module("compress.methods.refit"), "LARGEST_MAP", 10 * 32 * 17 * 20)
    compress.swap(model, method, X, calibration=[torch.randn(64, *X.shape[1:])], **options)
    assert max(batches) == 10


def test_a_step_takes_its_methods_own_options():
    plan = Plan(steps=[Step(layer="1.expand.conv", method="ghost", cheap_kernel=3)])
    assert apply_plan(mixed(), plan, X)[1].expand.conv.cheap.conv.kernel_size == (3, 3)
    with pytest.raises(ValueError, match="cheap_kernal"):
        Step(layer="1.expand.conv", method="ghost", cheap_kernal=3)


def test_methods_offer_their_own_candidates():
    offered = candidates(Editor(mixed(), X, Options(layers="all")))
    steps = {step.layer: [each for each in offered if each.layer == step.layer] for step in offered}
    assert [step.title for step in steps["1.project.conv"]] == ["ghost", "ghost-pc"]
    titles = "ghost, ghost-pe, micro, prune to 83%, prune to 67%, prune to 50%, prune to 33%, prune to 17%"
    assert [step.title for step in steps["1.expand.conv"]] == titles.split(", ")
