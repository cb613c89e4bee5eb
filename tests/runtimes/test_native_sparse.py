"""Pointwise convolutions that skip their inputs' zeros."""

import pytest
import torch
from torch import nn

pytest.importorskip("halide")

from compress.runtimes.native.build import runs_here
from tests.helpers import error
from tests.runtimes.test_native_winograd import compiled, run

TARGET = "x86-64-avx2"
pytestmark = pytest.mark.skipif(not runs_here(TARGET), reason="needs AVX2")


class Joined(nn.Module):
    """A pointwise layer over some of the channels of each of several rectified maps."""

    def __init__(self, widths, outputs, skipped=0, bias=0.0):
        super().__init__()
        self.skipped = skipped
        self.branches = nn.ModuleList(nn.Conv2d(3, skipped + width, 1) for width in widths)
        self.last = nn.Conv2d(sum(widths), outputs, 1)
        for branch in self.branches:
            branch.bias.data += bias

    def forward(self, x):
        return self.last(torch.cat([branch(x).relu()[:, self.skipped :] for branch in self.branches], 1))


def sparse_kernels(model, size, threads=1):
    program, image = compiled(model, (3, *size), target=TARGET, threads=threads), torch.randn(1, 3, *size)
    assert error(run(program, image).ravel(), model(image).flatten()) < 1e-5
    return [step.operators for step in program.steps if "sparse" in step.operators]


@pytest.mark.parametrize(
    ("widths", "skipped", "outputs", "size", "threads", "kernel"),
    [
        ([128], 0, 64, (3, 3), 1, "sparse"),
        ([197], 5, 235, (7, 9), 2, "sparse"),
        ([65, 100], 3, 96, (29, 31), 2, "sparse"),
        ([58, 29, 14, 2, 1], 3, 116, (3, 3), 1, "gather+sparse"),
        ([1, 130], 0, 50, (23, 19), 2, "gather+sparse"),
    ],
)
def test_any_runs_of_channels(widths, skipped, outputs, size, threads, kernel):
    assert sparse_kernels(Joined(widths, outputs, skipped), size, threads) == [kernel]


@pytest.mark.parametrize("bias", [-100, 100], ids=["all zero", "none zero"])
def test_empty_and_full_masks(bias):
    assert sparse_kernels(Joined([128], 64, bias=bias), (3, 3)) == ["sparse"]


@pytest.mark.parametrize(("size", "threads"), [((30, 29), 2), ((803, 1), 1)])
def test_in_strips_beside_a_depthwise_layer(size, threads):
    def depthwise(width):
        return nn.Conv2d(width, width, 3, padding=1, groups=width)

    before = nn.Conv2d(3, 100, 1), nn.ReLU(), depthwise(100), nn.ReLU6(), nn.Conv2d(100, 120, 1), nn.ReLU()
    model = nn.Sequential(*before, nn.Conv2d(120, 64, 1), depthwise(64))
    assert sparse_kernels(model, size, threads) == ["conv+depthwise+sparse", "sparse+depthwise"]


def test_an_activation_that_leaves_no_zeros_stays_dense():
    assert not sparse_kernels(nn.Sequential(nn.Conv2d(3, 128, 1), nn.SiLU(), nn.Conv2d(128, 64, 1)), (3, 3))
