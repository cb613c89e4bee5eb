import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import compress
from compress import runtimes
from compress.card import Source, update_card
from compress.outputs import map_leaves
from compress.runtimes.base import Job
from tests.helpers import ROOT, error, mixed, needs_native, write
from tests.weights import lively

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


@pytest.mark.parametrize("threads", [1, 2])
def test_peers_get_the_threads_that_were_asked_for(model, monkeypatch, threads):
    ort, ov, seen = import_module("compress.runtimes.ort").ort, import_module("compress.runtimes.ov").ov, []
    session, compile_model = ort.InferenceSession, ov.Core.compile_model
    monkeypatch.setattr(ort, "InferenceSession", lambda *a: seen.append(session(*a)) or seen[-1])
    monkeypatch.setattr(ov.Core, "compile_model", lambda *a: seen.append(compile_model(*a)) or seen[-1])
    compress.compile(model, X, "onnxruntime", threads=threads)
    assert seen[-1].get_session_options().intra_op_num_threads == threads
    compress.compile(model, X, "openvino", threads=threads)
    assert seen[-1].get_property("INFERENCE_NUM_THREADS") == min(threads, os.cpu_count())


@pytest.mark.parametrize("threads", [1, 3])
def test_pytorch_gets_the_threads_that_were_asked_for_and_then_its_own_back(threads):
    class Counting(torch.nn.Module):
        def forward(self, x):
            return torch.full((len(x),), torch.get_num_threads())

    before = torch.get_num_threads()
    assert compress.compile(Counting(), X, "torch", threads=threads)(X) == [threads]
    assert torch.get_num_threads() == before


def test_without_halide_the_default_is_onnxruntime(model, monkeypatch):
    monkeypatch.setattr(runtimes, "find_spec", lambda name: name != "halide")
    assert compress.compile(model, X).runtime == "onnxruntime"
    with pytest.raises(compress.UserError, match="needs halide"):
        compress.compile(model, X, "native")


@pytest.mark.parametrize("runtime", ["native", "litert"])
def test_a_python_that_is_too_new_is_named_as_the_obstacle(runtime, monkeypatch):
    monkeypatch.setattr(runtimes, "find_spec", lambda name: name == "onnxruntime")
    monkeypatch.setattr(runtimes, "sys", SimpleNamespace(platform="linux", version_info=(3, 14, 0)))
    with pytest.raises(compress.UserError, match=r"Python 3\.13 at the latest\)\. Use onnxruntime"):
        runtimes.require(runtime)


def test_on_windows_native_is_neither_the_default_nor_a_peer(model, monkeypatch):
    monkeypatch.setattr(runtimes, "sys", SimpleNamespace(platform="win32"))
    assert runtimes.default_peers()[:2] == ("onnxruntime", "openvino")
    assert compress.compile(model, X).runtime == "onnxruntime"
    with pytest.raises(runtimes.Unsupported, match="does not run on win32. Use onnxruntime or openvino"):
        compress.compile(model, X, "native")


def test_any_failure_to_build_is_a_refusal_with_its_reason(model, monkeypatch):
    monkeypatch.setattr(import_module("compress.runtimes.ov"), "build", lambda job: {}["a missing rule"])
    with pytest.raises(runtimes.Unsupported, match="openvino cannot take this model: 'a missing rule'"):
        compress.compile(model, X, "openvino")


def test_the_torch_artefact_carries_the_module_and_runs_no_source_from_its_card(tmp_path):
    write(Path("mine/parts.py"), "from torch import nn\nclass Twice(nn.Conv2d):\n def forward(s, x): return 2 * x\n")
    write(Path("mine/net.py"), "import parts\nmake = lambda: parts.Twice(3, 3, 1)\n")
    write(Path("theirs.py"), f"open({str(tmp_path / 'ran')!r}, 'w')\n")
    model = compress.create("mine/net.py:make", size=(17, 20))
    update_card(model, source=Source(name=f"{tmp_path / 'theirs.py'}:make"))
    artefact = runtimes.build(Job(model, X, tmp_path / "job"), "torch", "fp32")
    code = (
        "import numpy\nfrom compress.runtimes.artefact import Artefact\n"
        f"print(Artefact(*{tuple(artefact)}).load().run(numpy.ones((1, 3, 17, 20), 'f'))[0].mean())"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    assert float(printed) == 2 and not (tmp_path / "ran").exists()


class Heads(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = torch.nn.Conv2d(3, 4, 3), torch.nn.Conv2d(4, 2, 1, 2)

    def forward(self, x):
        maps = self.a(x)
        return {"out": maps, "none": None, "aux": [self.b(maps), (maps.mean((2, 3)), maps)]}


@pytest.mark.parametrize("runtime", [*QUANTISING, "torch"])
def test_outputs_come_in_the_models_own_containers(runtime):
    model, images = Heads(), torch.randn(3, *X.shape[1:])
    got, wanted = compress.compile(model, X, runtime)(images.numpy()), model(images)
    assert list(got) == ["out", "none", "aux"] and got["none"] is None
    assert type(got["aux"]) is list and type(got["aux"][1]) is tuple and type(got["out"]) is np.ndarray
    torch.testing.assert_close(map_leaves(torch.from_numpy, got), wanted, atol=1e-5, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("kernel", "dilation"), [(3, 2), ((2, 5), 3), (4, (1, 2))])
def test_same_padding_with_dilation_runs_on_onnxruntime(kernel, dilation):
    model = torch.nn.Conv2d(3, 4, kernel, padding="same", dilation=dilation)
    assert error(compress.compile(model, X, "onnxruntime")(X), model(X)) < 1e-5
