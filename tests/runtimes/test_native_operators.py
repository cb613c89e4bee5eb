"""Each operator, and random chains of windows, against PyTorch on an input that was not traced."""

import random
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import compress
from compress import runtimes
from compress.blocks.layers import ConvUnit
from compress.machine import instruction_sets
from compress.outputs import leaves
from compress.runtimes.base import Job
from tests.dense_networks import UNet, Yolo
from tests.helpers import TINY, error, needs_native
from tests.weights import lively

pytestmark = needs_native


def check(model, shape, precision="fp32", tolerance=1e-4, **options):
    """Without the comparison that every build gets, so that a mismatch is a failure and not a refusal."""
    images = 1.5 * torch.randn(4, *shape) + 0.3
    job = Job(model.eval(), torch.randn(1, *shape), Path("job"), calibration=images, **options)
    found = runtimes.draft(job, "native", precision).load().run(images[:1].numpy())
    for got, wanted in zip(found, leaves(model(images[:1].clone())), strict=True):
        assert error(got, wanted) < tolerance


class After(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.conv, self.function = nn.Conv2d(3, 24, 1), function

    def forward(self, x):
        return self.function(self.conv(x))


def constant(*shape):
    return torch.linspace(0.5, 2, torch.Size(shape).numel()).view(shape)


def trained(module):
    for parameter in module.parameters():
        parameter.data.normal_()
    return module


def written_in_place(x):
    part = x[:, :4]
    x[:, 2:8] *= 2
    x[..., 0] = 1.5
    x.data.add_(1)
    return x, part


def filled_in(x):
    swapped = torch.empty_like(x)
    swapped[:, :4] = x[:, -4:]
    swapped[:, 4:].copy_(x[:, :1])
    return swapped


def resized(x):
    modes = [F.interpolate(x, (9, 4), mode=mode) for mode in ("bicubic", "area", "nearest-exact")]
    by_factor = [F.interpolate(x, scale_factor=0.75, mode=mode) for mode in ("nearest", "bilinear")]
    return *modes, *by_factor, F.interpolate(x, 3, mode="bicubic", align_corners=True, antialias=True)


def eca(x):
    gate = F.conv1d(x.mean((2, 3))[:, None], constant(1, 1, 3), padding=1).sigmoid()
    return x * gate.view(len(x), -1, 1, 1).expand_as(x)


ACTIVATIONS = (
    *(nn.LeakyReLU(0.1), nn.ELU(0.7), nn.CELU(2), nn.SELU(), nn.Mish(), nn.Softplus(2), nn.Softsign(), nn.Tanh()),
    *(nn.LogSigmoid(), nn.GELU("tanh"), nn.Hardtanh(-1, 0.5), torch.exp, torch.abs, torch.erf, torch.neg),
)
CASES = {
    "activations": lambda: lambda x: [function(x) for function in ACTIVATIONS],
    "powers": lambda: lambda x: [(x.abs() + 1) ** exponent for exponent in (2, 3, -1, 0.5, -1.5, 0.3)],
    "prelu": lambda: trained(nn.PReLU(24)),
    "group norm": lambda: trained(nn.GroupNorm(4, 24)),
    "instance norm": lambda: trained(nn.InstanceNorm2d(24, affine=True)),
    "layer norm of maps": lambda: trained(nn.LayerNorm((24, 6, 10))),
    "channels last": lambda: (
        lambda x: (F.linear(F.layer_norm(x.permute(0, 2, 3, 1), (24,)), constant(7, 24).sin()) * constant(7)).movedim(
            3, 1
        )
    ),
    "transposed": lambda: nn.Sequential(nn.ConvTranspose2d(24, 16, 2, 2), nn.BatchNorm2d(16), nn.ReLU()),
    "transposed, overlapping": lambda: nn.Sequential(nn.ConvTranspose2d(24, 5, 4, 2, 1), nn.Conv2d(5, 3, 3)),
    "transposed, uneven": lambda: nn.ConvTranspose2d(24, 6, (3, 2), (2, 3), (1, 0), (1, 2), 2, dilation=(1, 2)),
    "transposed, depthwise": lambda: nn.ConvTranspose2d(24, 24, 4, 2, 1, groups=24),
    "pixel shuffle": lambda: nn.Sequential(nn.PixelShuffle(2), nn.Conv2d(6, 4, 1), nn.PixelUnshuffle(2)),
    "reflection": lambda: nn.Conv2d(24, 8, 3, padding=1, padding_mode="reflect"),
    "borders": lambda: lambda x: (F.pad(x, (1, 2, 0, 1), value=3), F.pad(x, (-1, 1)), F.pad(x, (0, 0, 0, 0, 2, 1))),
    "zeros before a maximum": lambda: nn.Sequential(nn.ZeroPad2d(1), nn.MaxPool2d(3)),
    "averages at the edge": lambda: lambda x: (F.avg_pool2d(x, 3, 2, 1, True, False), F.avg_pool2d(x, 4, 3, 0, True)),
    "adaptive": lambda: lambda x: (F.adaptive_avg_pool2d(x, (4, 5)), F.adaptive_max_pool2d(x, 7), x.amax((2, 3))),
    "softmax": lambda: lambda x: (x.softmax(1), x.log_softmax(-1), x.flatten(1).softmax(1)),
    "reductions": lambda: lambda x: (x.mean(3), x.sum((1, 2)), x.var((2, 3)), x.amin(1), F.normalize(x)),
    "spatial attention": lambda: lambda x: x * (x.mean(1, keepdim=True) + x.max(1, keepdim=True)[0]).sigmoid(),
    "coordinate attention": lambda: lambda x: x * (x.mean(3, keepdim=True) * x.mean(2, keepdim=True)),
    "channel attention": lambda: eca,
    "constants": lambda: lambda x: (constant(6, 10) - x, x / constant(10), 2 / (x.abs() + 1), x * constant(24, 6, 10)),
    "joined to a constant": lambda: lambda x: (torch.cat([x, constant(1, 2, 6, 10)], 1).relu(), constant(5, 4)),
    "space to depth": lambda: lambda x: torch.cat([x[..., ::2, ::2], x[..., 1::2, 1::2]], 1).relu(),
    "anchors": lambda: lambda x: x.view(len(x), 4, 6, 6, 10).permute(0, 3, 4, 1, 2).reshape(len(x), -1, 6).sigmoid(),
    "scrambled": lambda: lambda x: F.max_pool2d(x.flip(3).roll(1, 2).reshape(len(x), 15, 8, 12), 2),
    "filled in": lambda: filled_in,
    "resized": lambda: resized,
    "mixtures": lambda: lambda x: (x.add(x.relu(), alpha=0.2), x.lerp(x.tanh(), 0.3), F.softshrink(x), F.tanhshrink(x)),
    "moments": lambda: lambda x: (torch.var_mean(x, 1), torch.linalg.norm(x, dim=1), F.rms_norm(x, (10,))),
    "vectors": lambda: lambda x: (x @ constant(10), F.linear(x, constant(10)), F.adaptive_avg_pool1d(x.flatten(2), 7)),
    "in place": lambda: written_in_place,
    "dict": lambda: lambda x: {"maps": x, "pooled": [x.mean((2, 3)), x[:, 3]]},
}


@pytest.mark.parametrize("name", CASES)
def test_operator(name):
    check(After(CASES[name]()), (3, 6, 10))


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("int8", 0.1)])
@pytest.mark.parametrize("network", [UNet, lambda: Yolo(width=4, classes=3)], ids=["unet", "yolo"])
def test_a_segmenter_and_a_detector(network, precision, tolerance):
    check(lively(network(), torch.empty(1, 3, 32, 64)), (3, 32, 64), precision, tolerance)


def test_the_mean_of_a_large_map_does_not_drift():
    model = nn.Sequential(nn.Conv2d(1, 2, 1), nn.AdaptiveAvgPool2d(1))
    nn.init.constant_(model[0].bias, 20.1)
    check(model, (1, 1024, 1024))


def test_calibration_sees_a_tensor_before_it_is_overwritten():
    class Overwrites(nn.Conv2d):
        def forward(self, x):
            return super().forward(x[:, :8]) + x.relu_()

    check(After(Overwrites(8, 24, 1)), (3, 9, 9), "int8", 0.03)


def test_strips_that_skip_rows_on_two_threads():
    check(nn.Sequential(nn.Upsample(scale_factor=2, mode="bilinear"), nn.Conv2d(3, 144, 1, 2)), (3, 34, 20), threads=2)


@pytest.mark.skipif("AVX2" not in instruction_sets(), reason="needs an x86 CPU")
@pytest.mark.parametrize("target", ["host", "x86-64-avx2"])
@pytest.mark.parametrize("act", ["relu6", "relu", None])
@pytest.mark.parametrize("ghost", [False, True])
def test_depthwise_layers_in_sixteen_bits(target, act, ghost):
    from compress.runtimes.native.program import compile_program

    x, depthwise = torch.randn(1, 3, 23, 25), ConvUnit(80, 80, 3, groups=80, act="relu6")
    model = nn.Sequential(ConvUnit(3, 16, 3), ConvUnit(16, 80, act=act), depthwise, ConvUnit(80, 16))
    model = lively(compress.swap(model, "ghost-pe", x, layers="1.conv") if ghost else model, x)
    steps = compile_program(Job(model, x, Path("job"), 1, x, target), "int8").steps
    assert {kind for step in steps for kind in step.operators.split("+") if "depthwise" in kind} == {"depthwise16"}
    check(model, x.shape[1:], "int8", 0.05, target=target)


def test_the_first_layer_takes_images_brighter_than_any_that_calibrated_it():
    model = compress.create(TINY, size=16)
    dim, bright = 0.2 * torch.rand(8, 3, 16, 16), 2 + 0.2 * torch.rand(1, 3, 16, 16)
    del model[1:]
    run = runtimes.draft(Job(model, dim[:1], Path("job"), calibration=dim), "native", "int8").load().run
    assert error(run(bright.numpy())[0], model(bright)) < 0.02


def random_window(draw, channels, size):
    """Each axis has its own kernel, up to the size of the map, and its own stride and padding."""
    kernel = [draw.choice([1, 2, 3, 3, 5, 7, draw.randint(1, side), side]) for side in size]
    kernel = [min(side, extent + 2) for side, extent in zip(kernel, size, strict=True)]
    stride = [draw.choice([1, 1, 2, 3]) for _ in size]
    padding = [draw.randint(side > extent, side // 2) for side, extent in zip(kernel, size, strict=True)]
    layers = {
        "dense": lambda: nn.Conv2d(channels, draw.randint(1, 40), kernel, stride, padding),
        "depthwise": lambda: nn.Conv2d(channels, channels, kernel, stride, padding, groups=channels),
        "pointwise": lambda: nn.Sequential(nn.Conv2d(channels, draw.randint(1, 70), 1), nn.ReLU()),
        "max": lambda: nn.MaxPool2d(kernel, stride, padding, ceil_mode=draw.random() < 0.5),
        "average": lambda: nn.AvgPool2d(kernel, stride, padding, draw.random() < 0.5, draw.random() < 0.5),
    }
    return layers[draw.choice(list(layers))]()


@pytest.mark.parametrize("seed", range(24))
def test_random_windows(seed):
    draw, model = random.Random(seed), nn.Sequential()
    shape = draw.choice([1, 3, 17]), draw.randint(1, 45), draw.randint(1, 45)
    x = torch.randn(1, *shape)
    for _ in range(4):
        x = model.append(random_window(draw, x.shape[1], x.shape[2:]))[-1](x)
    target = "x86-64-avx2" if seed % 2 and "AVX2" in instruction_sets() else "host"
    check(model, shape, *(("fp32", 1e-4) if seed % 3 else ("int8", 0.1)), target=target, threads=1 + seed % 4 // 3)


def test_the_host_target_has_only_what_the_system_reports(monkeypatch):
    from compress import machine_code

    zen4 = machine_code.hl.Target("x86-64-linux-sse41-avx-f16c-fma-avx2-avx512-avx512_skylake-avx512_zen4-tune_znver4")
    monkeypatch.setattr(machine_code.hl, "get_host_target", lambda: zen4)
    monkeypatch.setattr(machine_code, "instruction_sets", lambda: ["SSE41", "AVX", "F16C", "FMA3", "AVX2"])
    assert machine_code.host_target() == machine_code.hl.Target("x86-64-linux-sse41-avx-f16c-fma-avx2")
