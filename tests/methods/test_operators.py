"""Swapping and pruning through what real networks contain."""

import copy
import warnings

import pytest
import torch
from timm.models.convnext import ConvNeXtBlock
from torch import nn
from torch.nn.utils import parametrizations, prune

import compress
from compress.card import card_of, example_for
from compress.graph.trace import trace
from compress.methods.edits import Replace, Select
from compress.methods.patches import filters_of, patches, sample_outputs
from compress.outputs import leaves
from tests.helpers import classifier, error
from tests.methods.networks import MIDDLES, MIXING, Code, UNet, Yolo, unit

X = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def around(middle):
    return nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), middle, nn.Conv2d(32, 4, 3)).eval()


def reloaded(small, model):
    compress.save(small, "small")
    return compress.load("small", base=model)


def deaf_to_removed_channels(model, small):
    """The whole model, whose dense layers get zeros in place of the channels that `small` has lost."""
    model = copy.deepcopy(model)
    for edit in card_of(small).edits:
        layer = model.get_submodule(edit.layer)
        if isinstance(layer, nn.Linear):
            shape = (layer.in_features,)
        elif isinstance(layer, nn.Conv2d | nn.ConvTranspose2d) and layer.groups < layer.in_channels:
            shape = (layer.in_channels, 1, 1)
        else:
            continue
        if edit.inputs:
            mask = torch.zeros(shape).index_fill(0, torch.tensor(edit.inputs), 1)
            layer.register_forward_pre_hook(lambda _, args, mask=mask: args[0] * mask)
    return model


@pytest.mark.parametrize("name", [*MIDDLES, *MIXING])
def test_pruning_goes_through(name):
    model = around((MIDDLES | MIXING)[name]())
    small = compress.swap(model, "l1", X, keep=0.5, layers="all")
    assert small[0].out_channels <= 24 and small[2].in_channels <= 24
    assert reloaded(small, model)(X).equal(small(X))
    if name in MIDDLES:
        assert error(small(X), deaf_to_removed_channels(model, small)(X)) < 1e-5


def test_a_map_that_is_flattened_into_a_linear_layer_is_pruned():
    model = nn.Sequential(unit(3, 32, 3, 2), nn.Flatten(), nn.Linear(32 * 16, 5)).eval()
    small = compress.swap(model, "l1", X, macs=0.5)
    assert small[2].in_features == 16 * 16
    assert error(small(X), deaf_to_removed_channels(model, small)(X)) < 1e-5


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda self, x: x.cumsum(1), "cumsum in '1', which cannot lose channels"),
        (lambda self, x: x.view(-1, 32, 64).view(-1, 32, 8, 8), "reshape in '1', which has a width written"),
        (lambda self, x: torch.cat([x[:, 20:], x[:, :20]], 1), "select in '1', which has a width written"),
    ],
)
def test_a_refusal_names_the_operator_in_the_way(function, message):
    with pytest.raises(compress.UserError, match=message):
        compress.swap(around(Code(function)), "l1", X, macs=0.5)


def test_a_written_width_spares_only_its_own_channels():
    fixed = Code(lambda self, x: x.view(-1, 32 * 64))
    model = nn.Sequential(unit(3, 64, 3), unit(64, 32, 3), fixed, nn.Linear(32 * 64, 5)).eval()
    small = compress.swap(model, "l1", X, macs=0.6)
    assert (small[0][0].out_channels, small[1][0].out_channels) == (32, 32)


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 2), (1, 2), groups=2),
        nn.ConvTranspose2d(4, 6, (3, 4), (2, 3), (1, 2), (1, 0), groups=2, dilation=(2, 1)),
        nn.Linear(7, 6),
    ],
)
@torch.no_grad()
def test_patches_times_filters_give_a_layers_outputs(layer):
    x = torch.randn(2, 4, 5, 7)
    op = trace(layer, x).outputs[0]
    product = (patches(op, x) @ filters_of(op).mT).transpose(0, 1).flatten(1)
    assert error(product, sample_outputs(layer, layer(x))) < 1e-5


NETWORKS = {
    "u-net": (UNet, 1),
    "yolo": (Yolo, 3),
    "convnext": (lambda: around(ConvNeXtBlock(32, ls_init_value=1.0)), 3),
    "wide linear": (lambda: nn.Sequential(unit(3, 32), nn.Flatten(), nn.Linear(32 * 64, 5)), 3),
}


@pytest.mark.parametrize("method", ["ghost-pe", "micro", "l1"])
@pytest.mark.parametrize("name", NETWORKS)
@torch.no_grad()
def test_whole_networks_swap_refit_and_reload(name, method):
    build, channels = NETWORKS[name]
    model, images = build().eval(), torch.randn(64, channels, 8, 8)
    options = {"macs": 0.6} if method == "l1" else {"layers": "all"}
    if (name, method) == ("wide linear", "micro"):
        options |= {"groups": 1, "reduction": 3}
    plain, fitted = (compress.swap(model, method, images[:1], calibration=data, **options) for data in (None, [images]))

    def distance(other):
        return sum((a - b).norm() for a, b in zip(leaves(other(images)), leaves(model(images)), strict=True))

    assert distance(fitted) < distance(plain)
    assert example_for(fitted).shape == (1, channels, 8, 8)
    torch.testing.assert_close(reloaded(fitted, model)(images), fitted(images), rtol=0, atol=0)


def test_heads_that_are_decoded_are_not_swapped():
    small = compress.swap(Yolo().eval(), "ghost", X, layers="all")
    assert {edit.layer.split(".")[0] for edit in card_of(small).edits if isinstance(edit, Replace)} == {"stages"}


def twin_filters(layer):
    weight, order = layer.weight.data, torch.randperm(len(layer.weight))
    weight /= weight.abs().sum(1, keepdim=True)
    weak, strong = order.chunk(2)
    weight[weak] = 0.9999 * weight[strong]
    if layer.bias is not None:
        layer.bias.data[weak] = layer.bias.data[strong]
    return layer


MEETINGS = {
    "product": lambda self, x: self.a(x) * self.b(x),
    "gate": lambda self, x: self.a(x) * self.b(x).sigmoid(),
    "sum": lambda self, x: self.a(x) + self.b(x),
    "difference": lambda self, x: self.a(x) - self.b(x),
    "maximum": lambda self, x: torch.maximum(self.a(x), self.b(x)),
    "chain": lambda self, x: (y := self.a(x)) * self.b(y),
    "concat": lambda self, x: torch.cat([self.a(x), self.b(x)], 1)[:, 16:48],
    "prelu": lambda self, x: self.b(self.prelu(self.a(x))),
    "channels last": lambda self, x: self.fc(self.b(self.a(x)).movedim(1, 3)).movedim(3, 1),
}


@pytest.mark.parametrize("meeting", MEETINGS)
def test_inheritance_is_right_where_units_meet(meeting):
    """Every filter has a twin, so half of them hold all there is."""
    a, b, fc = (twin_filters(layer) for layer in (nn.Conv2d(32, 32, 1), nn.Conv2d(32, 32, 1), nn.Linear(32, 32)))
    model = around(Code(MEETINGS[meeting], a=a, b=b, fc=fc, prelu=MIDDLES["prelu"]()[1]))
    small = compress.swap(model, "ghost", X, layers="all")
    assert compress.count(small, X).macs < compress.count(model, X).macs
    assert error(small(X), model(X)) < 1e-3


def test_tied_weights_and_aliased_layers_stay_as_they_are():
    first, second, aliased = (nn.Conv2d(32, 32, 1) for _ in range(3))
    second.weight = first.weight
    model = around(nn.Sequential(first, second, Code(lambda self, x: self.b(x), a=aliased, b=aliased), unit(32, 32)))
    small = compress.swap(model, "ghost", X)
    assert [edit.layer for edit in card_of(small).edits if isinstance(edit, Replace)] == ["1.3.0"]
    pruned = compress.swap(model, "l1", X, keep=0.5, layers="all")
    assert pruned[1][0].weight is pruned[1][1].weight and pruned[1][3][0].out_channels == 16


def test_a_head_that_runs_only_in_training_still_does():
    def forward(self, x):
        return (self.head(x), self.auxiliary(x)) if self.training else self.head(x)

    heads = Code(forward, head=nn.Conv2d(32, 4, 3), auxiliary=nn.Conv2d(32, 64, 3))
    model = nn.Sequential(unit(3, 32, 3), heads).eval()
    small = compress.swap(model, "l1", X, macs=0.5)
    assert small[0][0].out_channels == 16 and not small[1].training
    assert [output.shape[1] for output in small.train()(X)] == [4, 64]


COMPUTED = {
    "mask": lambda layer: prune.l1_unstructured(layer, "weight", 0.3),
    "old weight norm": nn.utils.weight_norm,
    "old spectral norm": nn.utils.spectral_norm,
    "weight norm": parametrizations.weight_norm,
    "spectral norm": parametrizations.spectral_norm,
}


@pytest.mark.parametrize("how", COMPUTED)
def test_computed_weights_are_swapped_as_plain_ones_are(how):
    model = classifier(unit(3, 32, 3), unit(32, 64), width=64)
    plain = copy.deepcopy(model)
    for index in (0, 1):
        with warnings.catch_warnings(action="ignore"):
            COMPUTED[how](model[index][0])
    wanted = model(X)
    for index in (0, 1):
        plain[index][0].weight.data = model[index][0].weight.detach()
    small, expected = (compress.swap(each, "ghost-pe", X, calibration=[X]) for each in (model, plain))
    torch.testing.assert_close(small(X), expected(X))
    assert small[0][0].weight.requires_grad and model(X).equal(wanted)
    assert reloaded(small, model)(X).equal(small(X))


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        (Select, {"inputs": (0, 0)}),
        (Select, {"outputs": (1, 1)}),
        (Select, {"outputs": ()}),
        (Replace, {"block": "nothing", "arguments": {}}),
        (Replace, {"block": "ghost", "arguments": {"inputs": 8, "outputs": 8, "eps": float("nan")}}),
        (Replace, {"block": "ghost", "arguments": {"inputs": 8, "outputs": 8, "stride": [0, 1]}}),
        (Replace, {"block": "micro", "arguments": {"inputs": 8, "outputs": 8, "hidden": 4, "act": "eval"}}),
    ],
)
def test_edits_check_their_fields(kind, fields):
    with pytest.raises(ValueError, match="validation error"):
        kind(layer="0", **fields, **{"absorbed": ()} if kind is Replace else {})
