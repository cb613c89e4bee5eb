import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

import compress
from compress.graph.counts import fvcore_macs, thop_macs
from compress.graph.trace import trace
from compress.graph.units import find_units
from tests.helpers import mixed

X = torch.randn(1, 16, 8, 8)


def test_macs_of_a_pointwise_convolution_are_per_image():
    assert compress.count(nn.Conv2d(16, 32, 1, bias=False), X.repeat(3, 1, 1, 1)).macs == 32_768


def test_folding_batchnorm_keeps_the_macs():
    pair = nn.Sequential(nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32)).eval()
    assert compress.count(pair, X).macs == compress.count(fuse_conv_bn_eval(*pair), X).macs


def test_counting_leaves_the_model_alone_and_fvcore_and_thop_agree():
    model, x = mixed().train(), torch.randn(1, 3, 16, 16)
    before = copy.deepcopy(model.state_dict())
    assert compress.count(model, x).macs == thop_macs(model, x) == sum(op.macs for op in trace(model, x).ops)
    assert compress.count(model, x).macs == fvcore_macs(model, x)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(module.training for module in model.modules())


def test_an_unknown_operator_is_named():
    class Sums(nn.Module):
        def forward(self, x):
            return x.cumsum(1)

    assert compress.count(Sums(), X).uncounted == ("aten::cumsum",)


def test_squeeze_excite_layers_are_skipped_with_a_reason():
    units = find_units(trace(compress.create("timm:mobilenetv3_small_100"), torch.randn(1, 3, 64, 64)))
    assert {unit.obstacle for unit in units if ".se." in unit.name} == {"after global pooling"}
    assert {unit.act.attrs["function"] for unit in units if unit.act and not unit.obstacle} == {"relu", "hardswish"}


def test_a_model_that_branches_on_values_cannot_be_traced():
    class Branches(nn.Conv2d):
        def forward(self, x):
            return super().forward(x if x.sum() > 0 else -x)

    with pytest.raises(compress.UserError, match="cannot be traced"):
        compress.swap(nn.Sequential(Branches(16, 32, 1)), "ghost", X)


def test_counting_needs_no_activations():
    huge = torch.empty(1, 1, 1, 1).expand(1, 16, 2**16, 2**16)  # its output would take half a terabyte
    layer = nn.Conv2d(16, 32, 1)
    assert compress.count(layer, huge).macs == thop_macs(layer, huge) == 16 * 32 * 2**32


def test_a_model_that_reads_values_is_counted_by_a_real_run():
    class Scaled(nn.Conv2d):
        def forward(self, x):
            return super().forward(x / x.max().item())

    assert compress.count(Scaled(16, 32, 1), X).macs == 32_768
