from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from compress import runtimes
from compress.machine import instruction_sets
from compress.runtimes.base import Job
from tests.helpers import error, needs_arm_tools, needs_native

pytestmark = [needs_native, pytest.mark.skipif("AVX2" not in instruction_sets(), reason="needs an x86 CPU")]


def in_int8(model, x, target="x86-64-avx2"):
    engine = runtimes.draft(Job(model, x, Path("job"), calibration=x, target=target), "native", "int8").load()
    assert engine.precision == "int8"
    return engine.run(x.numpy())[0]


@pytest.mark.parametrize("shape", [(9, 1, 1, 384), (9, 3, 3, 24), (9, 7, 7, 4)])
def test_scaled_groups_round_weights_as_finely_as_plain_bytes(shape):
    from compress.runtimes.native.operators import byte_pairs

    weight = np.random.default_rng(0).laplace(size=shape)
    unit, plain_unit = (each.reshape(-1, 1, 1, 1) for each in (byte_pairs.unit([weight]), abs(weight).max((1, 2, 3))))
    grouped, plain = byte_pairs.split(weight / unit)[2] * unit, np.rint(127 * weight / plain_unit) * plain_unit / 127
    assert (grouped - weight).std() < 1.05 * (plain - weight).std()


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("channels", "kernel"), [(3, 7), (8, 3), (44, 1), (1000, 1)])
def test_no_sum_saturates_when_every_input_is_at_its_highest_level(channels, kernel, sign):
    x, conv = torch.rand(2, min(channels, 3), 9, 9), nn.Conv2d(channels, 24, kernel)
    nn.init.uniform_(conv.weight, *sorted((0.9 * sign, sign)))
    spread, x[0] = nn.Conv2d(3, channels, 1, bias=False), 1
    nn.init.ones_(spread.weight)
    model = nn.Sequential(spread, conv) if channels > 3 else conv
    assert error(in_int8(model, x), model(x)) < 0.02


@pytest.mark.parametrize("target", ["host", "x86-64-avx2"])
def test_a_channel_without_weights_keeps_its_bias(target):
    x, expand, depthwise = torch.randn(2, 3, 9, 9), nn.Conv2d(16, 32, 1), nn.Conv2d(32, 32, 3, groups=32)
    model = nn.Sequential(nn.Conv2d(3, 16, 1), expand, nn.ReLU6(), depthwise, nn.Conv2d(32, 8, 1))
    with torch.no_grad():
        expand.weight[::2], expand.bias[::2] = 1e-12, 2
    assert error(in_int8(model, x, target), model(x)) < 0.03


@pytest.mark.parametrize("target", ["host", "x86-64-avx2"])
@pytest.mark.parametrize(
    ("colours", "kernel", "stride", "padding", "dilation"),
    [(1, 3, 2, 1, 1), (1, (4, 1), 1, 0, 1), (3, 3, (1, 2), (2, 1), 2), (3, 4, 4, 0, 1)],
)
def test_one_colour_is_multiplied_as_bytes(target, colours, kernel, stride, padding, dilation):
    x, conv = torch.rand(2, colours, 131, 150), nn.Conv2d(1, 24, kernel, stride, padding, dilation)
    conv.register_forward_pre_hook(lambda _, inputs: inputs[0][:, -1:])
    model = nn.Sequential(conv, nn.ReLU(), nn.MaxPool2d(3, 2, 1))
    assert error(in_int8(model, x, target), model(x)) < 0.02


@needs_arm_tools
@pytest.mark.parametrize("target", ["arm64", "arm64-dotprod"])
def test_one_colour_on_arm(target):
    from tests.runtimes.test_native_winograd import compiled, run_on_arm

    model = nn.Sequential(nn.Conv2d(1, 24, 3, 2, 1), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
    program, x = compiled(model, (1, 31, 50), "int8", target=target), torch.randn(1, 1, 31, 50) / 2
    assert error(run_on_arm(program, x), model(x).flatten()) < 0.03


def test_a_sigmoid_that_is_a_score_keeps_its_smallest_values():
    x, scores = torch.rand(2, 3, 9, 9), nn.Conv2d(16, 8, 1)
    nn.init.constant_(scores.bias, -12)
    model = nn.Sequential(nn.Conv2d(3, 16, 1), scores, nn.Sigmoid())
    np.testing.assert_allclose(in_int8(model, x), model(x).detach(), rtol=0.05)


@pytest.mark.parametrize("target", ["host", "x86-64-avx2"])
@pytest.mark.parametrize("activation", [nn.ReLU, nn.ReLU6])
def test_pooled_sums_keep_a_norms_negative_scales_and_the_ceiling(target, activation):
    x, norm = torch.rand(2, 3, 21, 18), nn.BatchNorm2d(20).eval()
    nn.init.uniform_(norm.weight, -20, 20)
    model = nn.Sequential(nn.Conv2d(3, 20, 3), norm, activation(), nn.MaxPool2d(3, 2, 1))
    assert error(in_int8(model, x, target), model(x)) < 0.03
