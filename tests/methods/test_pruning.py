import pytest
import torch
from torch import nn

import compress
from compress.blocks.layers import ConvUnit
from compress.graph.channels import couple
from compress.graph.counts import fvcore_macs
from compress.graph.trace import trace
from tests.helpers import Residual, Shuffled, classifier, error
from tests.methods.networks import Code, unit
from tests.weights import lively

X = torch.randn(1, 3, 32, 32, generator=torch.Generator().manual_seed(0))
MIDDLES = {
    "split and shuffle": lambda: (Shuffled(64), Shuffled(64)),
    "residual": lambda: (Residual(64, 96), Residual(64, 96)),
    "two groups": lambda: (ConvUnit(64, 64, 3, groups=2, act="relu"),),
    "depth multiplier": lambda: (ConvUnit(64, 128, 3, groups=64, act="relu"), ConvUnit(128, 64)),
}


@pytest.mark.parametrize("middle", MIDDLES)
@torch.no_grad()
def test_removing_dead_channels_changes_nothing(middle):
    model = lively(classifier(ConvUnit(3, 64, 3, 2, act="relu"), *MIDDLES[middle](), width=64), X)
    coupling = couple(trace(model, X))
    dead = torch.cat(
        [torch.from_numpy(group)[torch.randperm(len(group))[: len(group) // 2]] for group in coupling.groups]
    )
    for op in coupling.layers:
        for parameter in op.module.parameters():
            parameter[torch.isin(torch.from_numpy(coupling.bundles[op]), dead)] = 0
    small = compress.swap(model, "l1", X, layers="all", macs=0.65)
    assert small[0].conv.out_channels < 64
    assert error(small(X), model(X)) < 1e-5


@pytest.mark.parametrize("method", ["l1", "width"])
def test_the_budget_is_met_with_aligned_widths(method):
    model = compress.create("mobilenet-v2", 10, 32, form="imagenet")
    small = compress.swap(model, method, X, macs=0.7)
    assert 0.68 < compress.count(small, X).macs / compress.count(model, X).macs <= 0.7
    assert all(layer.out_channels % 8 == 0 for layer in small.modules() if isinstance(layer, nn.Conv2d))
    assert small.num_features == small.classifier.in_features


def test_the_default_budget_is_what_ghost_pe_reaches():
    model = compress.create("tcpd", 2, 32)
    ghost, pruned = (compress.count(compress.swap(model, method, X), X).macs for method in ("ghost-pe", "l1"))
    assert pruned == pytest.approx(ghost, rel=0.03)


def _gram(self, x):
    rows = x.flatten(2)
    return (rows @ rows.mT) @ rows


def _unused_head(self, x):
    self.head(x)
    return x


@pytest.mark.parametrize(
    "tail",
    [
        lambda: nn.ConvTranspose2d(32, 16, 2, 2),
        lambda: Code(_gram),
        lambda: Code(_unused_head, head=nn.Conv2d(32, 64, 1)),
    ],
)
@pytest.mark.parametrize("method", ["l1", "width"])
def test_the_budget_is_met_by_the_reported_count(method, tail):
    model = nn.Sequential(unit(3, 64, 3, 4), unit(64, 128, 3), unit(128, 32), tail()).eval()
    small = compress.swap(model, method, X, macs=0.5)
    assert 0.4 < fvcore_macs(small, X) / fvcore_macs(model, X) <= 0.5


def test_a_head_for_training_takes_no_part_in_the_budget():
    class Trained(nn.Sequential):
        def forward(self, x):
            return self[2](self[1](self[0](x)))

        def training_outputs(self, x):
            features = self[0](x)
            return self[2](self[1](features)), self[3](features)

    model = Trained(unit(3, 32, 3, 4), unit(32, 64, 3), nn.Conv2d(64, 2, 1), nn.Conv2d(32, 512, 3)).eval()
    small = compress.swap(model, "l1", X, macs=0.6)
    assert 0.5 < compress.count(small, X).macs / compress.count(model, X).macs <= 0.6
    assert small.training_outputs(X)[1].shape[1] == 512


KILLS = {
    "no filter": lambda model, index, dead: model[index][0].weight.index_fill_(0, dead, 0),
    "no scale": lambda model, index, dead: model[index][1].weight.index_fill_(0, dead, 0),
    "no reader": lambda model, index, dead: next(model[index + 1].parameters()).index_fill_(1, dead, 0),
}


@pytest.mark.parametrize("kill", KILLS)
@pytest.mark.parametrize(("layers", "macs"), [("all", 0.3), ("all", 0.6), ("auto", 0.45), ("auto", 0.8)])
@torch.no_grad()
def test_dead_channels_go_first(kill, layers, macs):
    """At 0.3 every one has to go, though that leaves widths that are not aligned."""
    model = nn.Sequential(unit(3, 24, 3, 4), unit(24, 40, 3), unit(40, 40), nn.Conv2d(40, 2, 1)).eval()
    for index in range(3):
        KILLS[kill](model, index, torch.arange(0, model[index][0].out_channels, 2))
    assert error(compress.swap(model, "l1", X, macs=macs, layers=layers)(X), model(X)) < 1e-5
