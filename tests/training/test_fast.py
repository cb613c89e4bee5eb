import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from timm.layers import BatchNormAct2d
from torch import nn

from compress.blocks import BLOCKS
from compress.blocks.layers import ConvUnit

layers = pytest.importorskip("compress.training.fast.layers", reason="Halide is not installed")
sides = st.integers(1, 9)


def agree(model, x, kernels):
    """Outputs, gradients and statistics against PyTorch's in float64. `kernels` must all have run."""
    for parameter in model.parameters():
        parameter.data.uniform_(0.5, 2).mul_(torch.randn_like(parameter).sign())
    exact, x = copy.deepcopy(model).double(), x.requires_grad_()
    x64 = x.detach().double().requires_grad_()
    with layers.FastLayers(model).installed(), torch.profiler.profile() as profile:
        y = model(x)
    assert {event.name for event in profile.events()} & {"Norm", "Depthwise"} == set(kernels)
    direction, y64 = torch.randn(y.shape), exact(x64)
    found = torch.autograd.grad(y, [x, *model.parameters()], direction, materialize_grads=True)
    wanted = torch.autograd.grad(y64, [x64, *exact.parameters()], direction.double(), materialize_grads=True)
    scale = max(gradient.abs().max() for gradient in wanted).item()
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-4 * scale, check_dtype=False)
    torch.testing.assert_close(y, y64, rtol=1e-3, atol=1e-3, check_dtype=False)
    torch.testing.assert_close(model.state_dict(), exact.state_dict(), rtol=1e-4, atol=1e-4, check_dtype=False)
    assert not any("forward" in vars(module) for module in model.modules())


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.integers(2, 40),
    sides,
    sides,
    st.sampled_from([(3, 1), (3, 2), (5, 2), (1, 1)]),
    st.sampled_from([None, "relu", "relu6", "silu"]),
)
def test_a_depthwise_unit_of_any_size(channels, height, width, window, act):
    torch.manual_seed(0)
    unit = ConvUnit(channels, channels, *window, groups=channels, act=act, eps=0.1)
    agree(unit, 2 * torch.randn(5, channels, height, width), ["Norm", "Depthwise"])


@pytest.mark.parametrize("name", ["ghost", "ghost-pe", "ghost-pc"])
@pytest.mark.parametrize(("outputs", "act"), [(48, "relu6"), (37, None)])
def test_a_ghost_block_ends_in_one_kernel(name, outputs, act):
    options = {} if name == "ghost" else {"offset": 0.5}
    agree(BLOCKS[name](10, outputs, act=act, eps=0.1, **options), torch.randn(4, 10, 5, 7), ["Norm"])


@pytest.mark.parametrize(
    ("build", "kernels"),
    [
        (lambda: BLOCKS["ghost-pe"](6, 12, offset=1.0, gated=False, act="relu"), ["Norm"]),
        (lambda: BLOCKS["ghost-pe"](6, 12, kernel=3, act="relu"), ["Norm", "Depthwise"]),
        (lambda: BatchNormAct2d(6, act_layer=nn.Hardswish), ["Norm"]),
        (lambda: nn.Sequential(nn.Conv2d(6, 9, 1), nn.ReLU(inplace=True), nn.BatchNorm2d(9), nn.ReLU6()), ["Norm"]),
        (lambda: nn.Sequential(nn.BatchNorm2d(6), nn.SiLU(inplace=True)), ["Norm"]),
        (lambda: nn.Sequential(nn.BatchNorm2d(6), nn.ReLU()).eval(), []),  # frozen statistics
        (lambda: nn.BatchNorm2d(6, momentum=None), []),
        (lambda: nn.Conv2d(6, 6, 3, padding=1, groups=6, bias=False, padding_mode="reflect"), []),
        (lambda: nn.Conv2d(6, 6, 3, padding="same", groups=6, bias=False), []),
        (lambda: nn.Conv2d(6, 6, (1, 3), groups=6, bias=False), []),
    ],
)
def test_other_layers_compute_what_they_did(build, kernels):
    agree(build(), torch.randn(4, 6, 5, 7), kernels)


def test_a_mean_far_from_zero_does_not_spoil_the_variance():
    agree(nn.BatchNorm2d(8), torch.randn(16, 8, 32, 32) + 300, ["Norm"])


def test_scoring_uses_the_running_statistics():
    block, x = BLOCKS["ghost-pe"](6, 12, offset=1.0, act="relu6"), torch.randn(4, 6, 5, 7)
    block(3 * x + 1)
    with torch.no_grad():
        wanted = block.eval()(x)
        with layers.FastLayers(block).installed():
            torch.testing.assert_close(block(x), wanted)


def test_the_number_of_threads_does_not_change_a_result():
    unit, x, found = ConvUnit(24, 24, 3, groups=24, act="relu"), torch.randn(7, 24, 9, 9), []
    for threads in (3, 1):  # the last is what the other tests run with
        torch.set_num_threads(threads)
        with layers.FastLayers(unit).installed():
            y = unit(x)
        found.append([y, *torch.autograd.grad(y, list(unit.parameters()), x)])
    torch.testing.assert_close(*found, rtol=0, atol=0)
