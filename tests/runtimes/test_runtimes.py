from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import numpy as np
import pytest
import torch

import compress
from benchmarks.common import lively
from compress import runtimes
from compress.outputs import map_leaves
from compress.runtimes.base import Job
from tests.helpers import error, mixed, needs_native

X = torch.randn(1, 3, 17, 20, generator=torch.Generator().manual_seed(0))
QUANTISING = [pytest.param("native", marks=needs_native), "onnxruntime", "openvino"]


@pytest.fixture
def model():
    return lively(compress.swap(mixed(), "ghost-pe", X), X)


@pytest.mark.parametrize("runtime", [*QUANTISING, "torch"])
def test_any_batch_of_any_floats_matches_pytorch_and_the_rest_is_refused(model, runtime):
    run, images = compress.compile(model, X.repeat(2, 1, 1, 1), runtime), torch.randn(5, 3, 17, 20)
    assert run.precision == "fp32"  # OpenVINO would pick bf16 where it can
    assert error(run(np.asfortranarray(images.double())), model(images)) < 1e-4
    for wrong in (images[..., 1:], images[0], images.byte(), images[:0]):
        with pytest.raises(compress.UserError, match="compiled for N×3×17×20"):
            run(wrong.numpy())


@pytest.mark.parametrize("runtime", QUANTISING)
def test_threads_can_share_a_compiled_model(model, runtime):
    run, images = compress.compile(model, X, runtime), np.random.default_rng(0).standard_normal((200, *X.shape))
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(run, images)), list(map(run, images)))


@pytest.mark.parametrize("runtime", QUANTISING)
def test_int8_is_static_and_close(model, runtime):
    with pytest.raises(compress.UserError, match="calibrate"):
        compress.compile(model, X, runtime, "int8")
    run = compress.compile(model, X, runtime, "int8", calibration=[torch.randn(16, 3, 17, 20)])
    assert run.precision == "int8" and 1e-5 < error(run(X.numpy()), model(X)) < 0.1


def test_denormal_weights_reach_no_runtime(model, tmp_path):
    model[0].conv.weight.data.fill_(1e-40)
    assert not Job(model, X, tmp_path).model[0].conv.weight.any()


def test_peers_get_the_threads_that_were_asked_for(model, monkeypatch):
    ort, ov, seen = import_module("compress.engines.ort").ort, import_module("compress.engines.ov").ov, []
    session, compile_model = ort.InferenceSession, ov.Core.compile_model
    monkeypatch.setattr(ort, "InferenceSession", lambda *a: seen.append(session(*a)) or seen[-1])
    monkeypatch.setattr(ov.Core, "compile_model", lambda *a: seen.append(compile_model(*a)) or seen[-1])
    for runtime in ("onnxruntime", "openvino"):
        compress.compile(model, X, runtime)
    assert seen[0].get_session_options().intra_op_num_threads == seen[1].get_property("INFERENCE_NUM_THREADS") == 1


def test_without_halide_the_default_is_onnxruntime(model, monkeypatch):
    monkeypatch.setattr(runtimes, "find_spec", lambda name: None)
    assert compress.compile(model, X).runtime == "onnxruntime"
    with pytest.raises(compress.UserError, match="needs Halide"):
        compress.compile(model, X, "native")


class Heads(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = torch.nn.Conv2d(3, 4, 3), torch.nn.Conv2d(4, 2, 1, 2)

    def forward(self, x):
        maps = self.a(x)
        return {"out": maps, "none": None, "aux": [self.b(maps), (maps.mean((2, 3)), maps)]}


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino", "torch"])
def test_outputs_come_in_the_models_own_containers(runtime):
    model, images = Heads(), torch.randn(3, *X.shape[1:])
    got, wanted = compress.compile(model, X, runtime)(images.numpy()), model(images)
    assert list(got) == ["out", "none", "aux"] and got["none"] is None
    assert type(got["aux"]) is list and type(got["aux"][1]) is tuple and type(got["out"]) is np.ndarray
    torch.testing.assert_close(map_leaves(torch.from_numpy, got), wanted, atol=1e-5, rtol=1e-4)
