"""Winograd's convolution against PyTorch's: its shapes, inputs, plans and targets, and where it is chosen."""

import ctypes
import random
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

pytest.importorskip("halide")

from compress.machine_code import runtime_object
from compress.runtimes.base import Job
from compress.runtimes.native import driver, passes, winograd_pass
from compress.runtimes.native.build import bundle, runs_here
from compress.runtimes.native.llvm_linker import link
from compress.runtimes.native.operators import winograd, winograd_plan
from compress.runtimes.native.program import compile_program
from tests.helpers import error, needs_arm_tools
from tests.weights import lively

TOLERANCE = 1e-5  # of the largest output


@pytest.fixture
def always(monkeypatch):
    """Even for layers too small to gain, which are the quick ones to test."""
    monkeypatch.setattr(winograd_pass, "_is_faster", lambda node, target: True)


def compiled(model, shape, precision="fp32", float_layers=(), **options):
    images = torch.randn(4, *shape)
    job = Job(model.eval(), images[:1], Path("job"), calibration=images, **options)
    return compile_program(job, precision, float_layers)


def winograd_layers(program):
    return [layer for step in program.steps if "winograd" in step.operators for layer in step.layers]


def run(program, image):
    """With an arena full of NaN."""
    executable = link(bundle(program))
    ctypes.memset(executable.memory()[1], 0xFF, program.arena_bytes)
    return executable(image.numpy())[0]


def run_on_arm(program, image):
    Path("model.o").write_bytes(driver.standalone(program, "network"))
    objects = {"runtime": runtime_object(program.target.halide), **program.objects}
    for name, code in objects.items():
        Path(f"{name}.o").write_bytes(code)
    Path("main.c").write_text(f"""
        #include <stdio.h>
        #include <string.h>
        void network(const float *, float *, void *);
        _Alignas(64) char arena[{program.arena_bytes}];
        float input[{image.numel()}], output[{np.prod(program.output_shapes[0])}];
        int main(void) {{
            memset(arena, 0xFF, sizeof arena);
            fread(input, sizeof input, 1, stdin);
            network(input, output, arena);
            return !fwrite(output, sizeof output, 1, stdout);
        }}""")
    files = ["main.c", "model.o", *(f"{name}.o" for name in objects)]
    subprocess.run(["aarch64-linux-gnu-gcc", "-static", *files, "-lpthread", "-ldl", "-lm"], check=True)
    written = subprocess.check_output(["qemu-aarch64", "a.out"], input=image.numpy().tobytes())
    return np.frombuffer(written, np.float32).copy()


def check(model, shape, count=1, runner=run, **options):
    program, image = compiled(model, shape, **options), torch.randn(1, *shape) + 0.5
    assert len(winograd_layers(program)) == count
    wanted = model(image).detach().numpy().ravel()
    np.testing.assert_allclose(runner(program, image).ravel(), wanted, rtol=0, atol=TOLERANCE * np.abs(wanted).max())


def layer(inputs, outputs, padding=(1, 1, 1, 1)):
    return nn.Sequential(nn.Conv2d(3, inputs, 1), nn.ReLU(), nn.ZeroPad2d(padding), nn.Conv2d(inputs, outputs, 3))


class Parts(nn.Module):
    """A slice that starts inside a vector and unevenly spaced channels are joined, and a residual follows."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.skip = nn.Conv2d(3, 43, 1), nn.Conv2d(3, 21, 1), nn.Conv2d(3, 24, 1)
        self.mix = nn.Sequential(nn.Conv2d(27, 24, 3, padding=1), nn.BatchNorm2d(24), nn.SiLU())

    def forward(self, x):
        skip, second = self.skip(x).relu(), self.second(x)
        joined = torch.cat([second[:, 17:20], self.first(x)[:, 19:41], second[:, 2:4]], 1)
        return F.relu(self.mix(joined) + skip)


@pytest.mark.parametrize("seed", range(10))
def test_any_plan_suits_any_shape_and_padding(seed, always, monkeypatch):
    draw = random.Random(seed)
    padding = [draw.choice((0, 1, 1, 2, 5)) for _ in range(4)]
    size = [draw.randint(max(2, 3 - before - after), 23) for before, after in (padding[2:], padding[:2])]

    def any_plan(work):
        return random.Random(seed).choice([plan for plan in winograd_plan.plans(work) if plan.side == 2 + seed % 2 * 2])

    monkeypatch.setattr(winograd, "best_plan", any_plan)
    monkeypatch.setattr(passes, "crop_dense_windows", lambda outputs: None)  # which can leave less than 3×3
    monkeypatch.setattr(winograd_plan, "PREFETCH_BYTES", draw.choice((0, winograd_plan.PREFETCH_BYTES)))
    target = draw.choice(("host", "x86-64-avx2"))
    model = layer(draw.choice((1, 2, 7, 16, 35, 70)), draw.randint(1, 100), padding)
    check(model, (3, *size), threads=draw.randint(1, 4), target=target if runs_here(target) else "host")


def test_parts_and_an_epilogue(always):
    check(lively(Parts(), torch.randn(2, 3, 13, 18)), (3, 13, 18), threads=2)


@needs_arm_tools
def test_on_arm(always):
    model = nn.Sequential(Parts(), nn.Conv2d(24, 96, 3), nn.ReLU(), nn.Conv2d(96, 64, 3, padding=1))
    check(lively(model, torch.randn(2, 3, 13, 18)), (3, 13, 18), 3, run_on_arm, target="arm64", threads=2)


def test_a_deep_sum_of_positive_inputs_stays_accurate():
    check(layer(512, 32), (3, 28, 28))


def test_only_dense_3x3_layers_with_enough_work_are_swapped():
    model = nn.Sequential(
        nn.Conv2d(3, 32, 3, padding=1),
        nn.Conv2d(32, 32, 3, padding=1),
        nn.Conv2d(32, 32, 3, padding=2, dilation=2),
        nn.Conv2d(32, 32, 3, stride=8),
        nn.Conv2d(32, 8, 3),
    )
    assert winograd_layers(compiled(model, (3, 32, 32))) == ["1"]
    for target, layers in ("x86-64-avx2", ["1"]), ("x86-64-avx512-vnni", []):
        quantised = compiled(model[:2], (3, 48, 48), "int8", target=target)
        assert "1" in quantised.int8_layers and winograd_layers(quantised) == layers


needs_avx2 = pytest.mark.skipif(not runs_here("x86-64-avx2"), reason="needs AVX2")


def in_integers(model, image, **options):
    """With the image as its own calibration, so that nothing is clipped."""
    job = Job(model.eval(), image, Path("job"), calibration=image, target="x86-64-avx2", **options)
    return compile_program(job, "int8")


@needs_avx2
@pytest.mark.parametrize("seed", range(5))
def test_in_integers_it_is_as_accurate_as_the_direct_sum(seed, monkeypatch):
    draw = random.Random(seed)
    padding, image = [draw.choice((0, 1, 2)) for _ in range(4)], torch.randn(1, 3, draw.randint(5, 23), 18)
    model = lively(Parts(), image) if seed == 0 else layer((7, 24, 35, 256)[seed - 1], draw.randint(2, 40), padding)
    monkeypatch.setattr(winograd_plan, "PREFETCH_BYTES", seed % 2 * winograd_plan.PREFETCH_BYTES)
    errors = {}
    for chosen in False, True:
        monkeypatch.setattr(winograd_pass, "_is_faster", lambda node, target, chosen=chosen: chosen)
        program = in_integers(model, image, threads=1 + seed % 2)
        assert len(winograd_layers(program)) == chosen
        errors[chosen] = error(run(program, image), model(image))
    assert errors[True] < 1.1 * errors[False] < 0.05


@needs_avx2
def test_the_worst_input_does_not_overflow_the_integer_sums(always):
    """Every channel is alike, and its levels are 0 or 255 by the signs of one point's coefficients."""
    model = layer(256, 8, (0, 0, 0, 0))
    with torch.no_grad():
        for conv in model[0], model[3]:
            conv.weight.fill_(0.01), conv.bias.zero_()
    signs = torch.tensor([1.0, -1, -1, 1, 1, 1])
    image = (signs.outer(signs) > 0).float().expand(1, 3, 6, 6).contiguous()
    program = in_integers(model, image)
    assert winograd_layers(program) == ["3"]
    assert error(run(program, image), model(image)) < 0.02


@pytest.mark.parametrize("groups", [1, 32])
def test_a_layer_left_in_floats_feeds_integer_ones(groups):
    model = nn.Sequential(
        *layer(32, 32), nn.ReLU(), nn.Conv2d(32, 32, 3, groups=groups), nn.ReLU(), nn.Conv2d(32, 8, 1)
    )
    program, image = compiled(model, (3, 30, 30), "int8", float_layers=["3"]), torch.randn(1, 3, 30, 30)
    assert winograd_layers(program)[0] == "3" and "3" not in program.int8_layers and program.int8_layers
    assert error(run(program, image), model(image)) < 0.05


@pytest.mark.parametrize(
    ("size", "window", "taps"),
    [((1, 1), (3, 1, 1), 1), ((2, 1), (3, 1, 1), 3), ((2, 2), (3, 2, 1), 4), ((3, 9), (3, 1, 4, 4), 3)],
)
def test_taps_that_read_only_padding_cost_nothing(size, window, taps):
    model, image = nn.Sequential(nn.Conv2d(3, 16, 1), nn.Conv2d(16, 16, *window)), torch.randn(1, 3, *size)
    program, wanted = compiled(model, (3, *size)), model(image)
    assert sum(step.macs for step in program.steps) == 16 * image.numel() + 16 * taps * wanted.numel()
    assert error(run(program, image).ravel(), wanted.flatten()) < TOLERANCE


class Gated(nn.Module):
    """Its epilogue reads a tensor of one pixel, a constant map, and the layer's own input."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 20, 1), nn.Conv2d(20, 20, 3, padding=1)
        self.offsets = nn.Parameter(torch.randn(20, 9, 11))

    def forward(self, x):
        x = self.first(x)
        return self.second(x) * x.mean((2, 3), keepdim=True).sigmoid() + self.offsets + x


def test_an_epilogue_with_a_gate_and_a_constant(always):
    check(Gated(), (3, 9, 11))


@pytest.mark.parametrize("size", [(3, 3), (3, 12), (12, 3)])
def test_outputs_of_one_row_or_column(size, always):
    check(layer(20, 20, (0, 0, 0, 0)), (3, *size))


@pytest.mark.parametrize(
    ("size", "padding", "kernel", "dilation"), [((3, 3), (0, 3, 0, 3), 2, 4), ((1, 7), (4, 4, 1, 1), (2, 5), 2)]
)
def test_a_window_that_is_cropped_to_one_tap_or_to_padding_alone(size, padding, kernel, dilation):
    model = nn.Sequential(nn.Conv2d(3, 16, 1), nn.ZeroPad2d(padding), nn.Conv2d(16, 16, kernel, dilation=dilation))
    image = torch.randn(1, 3, *size)
    assert error(run(compiled(model, (3, *size)), image).ravel(), model(image).flatten()) < TOLERANCE
