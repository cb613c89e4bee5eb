import pytest
import torch
from torch import nn

import compress
from benchmarks.common import lively
from compress.blocks.layers import ConvUnit
from compress.graph.channels import couple
from compress.graph.trace import trace
from tests.helpers import Residual, Shuffled, classifier, error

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
        [torch.from_numpy(group)[torch.randperm(len(group))[: len(group) // 2]] for group in coupling.groups()]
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
