"""Convolutions in narrow groups, which native runs as one kernel."""

import pytest
import torch
from torch import nn

pytest.importorskip("halide")

from tests.helpers import error, needs_arm_tools
from tests.runtimes.test_native_winograd import compiled, run, run_on_arm

TOLERANCES = {"fp32": 1e-5, "int8": 0.03}


def check(group, groups, kernel, stride, side, precision, runner=run, **options):
    channels = group * groups
    grouped = nn.Conv2d(channels, channels, kernel, stride, kernel // 2, groups=groups)
    model = nn.Sequential(nn.Conv2d(3, channels, 1), nn.Hardswish(), grouped, nn.ReLU(), nn.Conv2d(channels, 8, 1))
    program, image = compiled(model, (3, side, side + 1), precision, **options), torch.randn(1, 3, side, side + 1) / 2
    assert sum("2" in step.layers for step in program.steps) == 1
    assert error(runner(program, image).ravel(), model(image).flatten()) < TOLERANCES[precision]


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize(
    ("group", "groups", "kernel", "stride", "side", "threads"),
    [(2, 13, 3, 1, 9, 1), (4, 9, 1, 1, 22, 2), (8, 13, 3, 2, 30, 2), (16, 11, 3, 1, 5, 2), (8, 60, 3, 1, 3, 2)],
)
def test_narrow_groups_are_one_kernel(group, groups, kernel, stride, side, threads, precision):
    check(group, groups, kernel, stride, side, precision, threads=threads)


@pytest.mark.parametrize("precision", TOLERANCES)
def test_narrow_groups_read_channels_that_lie_in_several_tensors(precision):
    shuffled = nn.Conv2d(3, 64, 1), nn.Conv2d(64, 64, 1, groups=2), nn.ReLU(), nn.ChannelShuffle(2)
    model, image = nn.Sequential(*shuffled, nn.Conv2d(64, 64, 3, groups=8)), torch.randn(1, 3, 9, 9) / 2
    program = compiled(model, (3, 9, 9), precision)
    assert sum("4" in step.layers and step.macs > 0 for step in program.steps) == 1
    assert error(run(program, image).ravel(), model(image).flatten()) < TOLERANCES[precision]


@needs_arm_tools
@pytest.mark.parametrize(("target", "precision"), [("arm64", "fp32"), ("arm64", "int8"), ("arm64-dotprod", "int8")])
def test_on_arm(target, precision):
    check(8, 5, 3, 1, 7, precision, run_on_arm, target=target)


@pytest.mark.parametrize("precision", TOLERANCES)
def test_wide_groups_of_few_inputs_are_one_kernel(precision):
    model, image = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Conv2d(4, 80, 1, groups=2)), torch.randn(1, 3, 9, 9) / 2
    program = compiled(model, (3, 9, 9), precision)
    assert sum("1" in step.layers and step.macs > 0 for step in program.steps) == 1
    assert error(run(program, image).ravel(), model(image).flatten()) < TOLERANCES[precision]
