import platform
import shutil
import subprocess
import sys
from importlib import import_module

import numpy as np
import pytest
import torch
from torch import nn

import compress
from compress import runtimes
from compress.deploy.export import export
from compress.runtimes import int8
from compress.runtimes.artefact import Artefact
from compress.runtimes.base import Job
from tests.helpers import ROOT, error, needs_native

X = torch.randn(1, 3, 8, 8, generator=torch.Generator().manual_seed(0))
PEERS = {"onnxruntime": "ort", "openvino": "ov"}


@torch.no_grad()
def network(outlier=False):
    """With `outlier`, layer 4 reads a channel that it ignores, and that is a million times the others."""
    layers = [nn.Conv2d(3, 16, 3), nn.ReLU()]
    for _ in range(4):
        layers += nn.Conv2d(16, 16, 1), nn.ReLU()
        nn.init.kaiming_normal_(layers[-2].weight)
    if outlier:
        layers[2].weight[0] = 1e6 * layers[2].weight[0].abs()
        layers[4].weight[:, 0] = 0
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16 * 36, 10)).eval()


def decibels(got, wanted):
    wanted = np.asarray(wanted.detach() if torch.is_tensor(wanted) else wanted)
    return 10 * np.log10(wanted.var() / np.square(got - wanted).mean())


@pytest.mark.parametrize("runtime", PEERS)
def test_a_sound_model_is_built_once_and_wholly_in_int8(runtime, monkeypatch, capsys):
    quantiser, builds = import_module(f"compress.runtimes.{PEERS[runtime]}").Quantiser, []
    build = quantiser.build
    monkeypatch.setattr(quantiser, "build", lambda self, *a: builds.append(self.job.calibration) or build(self, *a))
    model, images = network(), torch.randn(40, 3, 8, 8)
    run = compress.compile(model, X, runtime, "int8", calibration=[images])
    (calibrated,) = builds
    held = images[[not (image == calibrated).all(dim=(1, 2, 3)).any() for image in images]]
    assert run.precision == "int8" and run.agreement.float_layers == () and run.agreement.images == len(held) == 10
    assert run.agreement.sqnr_db == pytest.approx(decibels(run(held), model(held)), abs=0.1)
    assert run.agreement.top1 == 100 * np.mean(run(held).argmax(1) == model(held).argmax(1).numpy())
    assert f"int8 on {runtime}: on 10 images held apart" in capsys.readouterr().err


@pytest.mark.parametrize("runtime", [pytest.param("native", marks=needs_native), *PEERS])
def test_only_the_layers_that_cost_the_answers_stay_in_float(tmp_path, runtime):
    model, images, fresh = network(outlier=True), torch.randn(32, 3, 8, 8), torch.randn(64, 3, 8, 8)
    job = Job(model, X, tmp_path, calibration=images, keep_answers=False)
    assert decibels(job.compiled(runtime, runtimes.build(job, runtime, "int8"))(fresh), model(fresh)) < 6
    run = compress.compile(model, X, runtime, "int8", calibration=[images])
    assert run.precision == "int8" and decibels(run(fresh), model(fresh)) > 15
    spared = {name.strip("/").partition("/")[0] for name in run.agreement.float_layers}
    assert "4" in spared and not spared & {"0", "6", "8"}


def test_boxes_in_pixels_do_not_hide_the_loss_of_the_scores_beside_them():
    class Decoded(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = network()[:-3]

        def forward(self, x):
            maps = self.body(x).flatten(2)
            return torch.cat([640 * maps[:, :4].sigmoid(), maps[:, 4:6].sigmoid()], dim=1)

    model, images = Decoded(), torch.randn(32, 3, 8, 8)
    run = compress.compile(model, X, "onnxruntime", "int8", calibration=[images])
    assert run.precision == "int8" and run.agreement.top1 is None
    assert decibels(run(images)[:, 4:], model(images)[:, 4:]) > 15


def test_a_model_that_int8_cannot_keep_is_built_in_fp32_and_says_so(monkeypatch):
    monkeypatch.setattr(int8, "LEAST_SQNR_DB", 100)
    run = compress.compile(network(), X, "onnxruntime", "int8", calibration=[torch.randn(8, 3, 8, 8)])
    assert run.precision == "fp32" and len(run.agreement.float_layers) == 6


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu on x86")
def test_exports_give_the_same_outputs_on_a_cpu_without_vnni(tmp_path):
    """Large weights of one sign on large inputs are what overflows sums of pairs in 16 bits."""
    model = nn.Sequential(nn.Conv2d(3, 32, 1), nn.ReLU(), nn.Conv2d(32, 32, 1), nn.ReLU(), nn.Conv2d(32, 8, 1))
    for layer in model[::2]:
        nn.init.uniform_(layer.weight, 0.9, 1)
    images, artefacts = torch.rand(8, 3, 8, 8), []
    for kind, file, engine in (("onnx", "m.onnx", "ort"), ("openvino", "m.xml", "ov")):
        assert not export(model, file, X, format=kind, precision="int8", calibration=[images]).float_layers
        artefacts.append(tuple(Artefact(f"compress.runtimes.{engine}", str(tmp_path / file), (), 1)))
    np.save("x.npy", images[:1])
    code = (
        "import numpy as np\nfrom compress.runtimes.artefact import Artefact\n"
        f"x, engines = np.load({str(tmp_path / 'x.npy')!r}), [Artefact(*each).load() for each in {artefacts}]\n"
        "assert all(engine.precision == 'int8' for engine in engines)\n"
        f"np.save({str(tmp_path / 'y.npy')!r}, [engine.run(x)[0] for engine in engines])"
    )
    subprocess.run(["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", code], check=True, cwd=ROOT)
    assert min(decibels(got, model(images[:1])) for got in np.load("y.npy")) > 30


def test_the_rare_peaks_of_a_map_are_not_clipped_to_gain_decibels():
    """One image in eight holds an object, a hundred times as bright as the rest. Those held apart hold none."""
    model, images = nn.Sequential(*(nn.Conv2d(3, 3, 1, bias=False) for _ in range(2))), torch.randn(32, 3, 8, 8)
    images[::8, :, 4, 4] = 100
    run = compress.compile(model, X, "onnxruntime", "int8", calibration=[images])
    assert error(run(images[::8]), model(images[::8])) < 0.1
