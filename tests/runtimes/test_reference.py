"""What is built is compared with PyTorch: faults are refused, and rounding is not taken for one."""

import numpy as np
import pytest
import torch
from torch import nn

import compress
from compress.runtimes import Unsupported
from compress.runtimes.base import Job
from compress.runtimes.reference import outputs_of
from tests.helpers import error, needs_native

X = torch.randn(1, 3, 9, 9, generator=torch.Generator().manual_seed(0))
PEERS = ["onnxruntime", "openvino"]


class After(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.conv, self.step = nn.Conv2d(3, 8, 3), step

    def forward(self, x):
        return self.step(self.conv(x), x)


FROZEN = {
    "item": lambda y, x: y * x.abs().max().item(),
    "numpy": lambda y, x: y + torch.from_numpy(np.tanh(y.detach().numpy())),
    "branch up": lambda y, x: y if x.mean() < 0.3 else -y,
    "branch down": lambda y, x: y if x.mean() > -0.3 else -y,
}


@pytest.mark.parametrize("runtime", PEERS)
@pytest.mark.parametrize("step", FROZEN)
def test_a_value_frozen_at_the_example_is_refused(runtime, step):
    with pytest.raises(Unsupported, match="does not match PyTorch.*It matches on the example"):
        compress.compile(After(FROZEN[step]), X, runtime)


def test_int8_is_refused_for_the_same_fault_and_not_blamed_for_it():
    with pytest.raises(Unsupported, match="It matches on the example"):
        compress.compile(After(FROZEN["numpy"]), X, "onnxruntime", "int8", calibration=[torch.randn(8, 3, 9, 9)])


@needs_native
def test_native_never_freezes_a_function_that_the_tracer_cannot_see_into():
    gate = torch.jit.CompilationUnit("def gate(x):\n    return (x + 3).clamp(0, 6) / 6\n").gate
    with pytest.raises(Unsupported):
        compress.compile(After(lambda y, x: y * gate(y.mean((2, 3), keepdim=True))), X, "native")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda y: [y * 1.002], "'outputs' is off by .* differs on the example too"),
        (lambda y: [np.where(y == y.max(), np.nan, y)], "off by nan"),
        (lambda y: [y[0]], r"shape \(8, 7, 7\) where PyTorch's has \(1, 8, 7, 7\)"),
        (lambda y: [y, y], "2 outputs where PyTorch has 1"),
    ],
)
def test_a_difference_is_named(tmp_path, fault, message):
    job = Job(After(lambda y, x: y), X, tmp_path)
    with pytest.raises(Unsupported, match=message):
        job.reference.check(lambda images: fault(*outputs_of(job.model, images)), "it")


def _positive(y, x):
    assert x.min() >= 0
    return y


SOUND = {
    "cancellation": lambda y, x: (y * 3 + 3e4) / 3 - 1e4,
    "chaos": lambda y, x: torch.sin(300 * torch.sin(300 * y)),
    "not finite": lambda y, x: (y.log(), (100 * y).exp()),
    "tiny": lambda y, x: torch.sigmoid(y - 40),
    "zeros": lambda y, x: y.relu() * (-y).relu(),
    "ties": lambda y, x: (y.relu().argmax(1), y > 0, (y > 0.1) * y),
    "asserts a range": _positive,
}


@pytest.mark.parametrize("runtime", PEERS)
@pytest.mark.parametrize("step", SOUND)
def test_there_is_no_false_alarm(runtime, step):
    assert compress.compile(After(SOUND[step]), X.abs(), runtime).precision == "fp32"


@pytest.mark.parametrize("step", [lambda y, x: y - y.mean(0), lambda y, x: y.sum(0)])
def test_a_batch_is_not_cut_up_if_its_images_meet(step):
    model, images = After(step), torch.randn(4, 3, 9, 9)
    run = compress.compile(model, images[:2], "onnxruntime")
    assert error(run(images[2:]), model(images[2:])) < 1e-4
    with pytest.raises(compress.UserError, match="only batches of 2"):
        run(images)


@pytest.mark.parametrize("runtime", [pytest.param("native", marks=needs_native), *PEERS])
def test_an_output_without_a_batch_axis_keeps_its_shape(runtime):
    model = After(lambda y, x: y.mean((2, 3), keepdim=True).squeeze())
    assert error(compress.compile(model, X, runtime)(X), model(X)) < 1e-4
