"""A conversion takes seconds, so these tests share two models, which the cache then holds."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import compress
from compress import runtimes
from compress.blocks import GhostPE
from compress.cache import cached
from compress.card import Preprocess, update_card
from compress.deploy.pack import write_pack
from compress.measure.latency import TimingConfig
from compress.outputs import leaves, map_leaves
from compress.runtimes import RUNTIMES
from compress.runtimes.base import Job
from compress.store import results
from tests.helpers import ROOT, error
from tests.runtimes.test_int8 import X, decibels, network

AS_SHIPPED = RUNTIMES["litert"]
pytestmark = pytest.mark.skipif(bool(AS_SHIPPED.obstacle()), reason="the extra [litert] is not installed")


class Heads(nn.Module):
    """With a gate of zeros, a filter that is all bias, and over ten outputs, which LiteRT lists alphabetically."""

    def __init__(self):
        super().__init__()
        self.stem, self.block = nn.Conv2d(1, 6, 3), GhostPE(6, 12, act="relu")
        self.block.main.conv.weight.data[0], self.block.main.norm.bias.data[0] = 1e-12, 1  # as weight decay leaves some

    def forward(self, x):
        maps = self.block(nn.functional.hardswish(self.stem(x)))
        return {"maps": maps, "means": maps.mean((2, 3)), "first": [maps[:, :count] for count in range(1, 11)]}


@pytest.fixture
def job(tmp_path):
    model = Heads().eval()
    update_card(model, preprocess=Preprocess(size=(9, 12), mean=(0.5,), std=(0.25,)), class_names=("é", "b"))
    return Job(model, torch.randn(2, 1, 9, 12), tmp_path, 2, torch.randn(16, 1, 9, 12), keep_answers=False)


def interpreter(**source):
    opened = import_module("ai_edge_litert.interpreter").Interpreter(**source)
    opened.allocate_tensors()
    return opened


def test_any_outputs_channels_and_batch_match_pytorch_from_several_threads_and_quietly(job, capfd):
    run, batches = job.compiled("litert", runtimes.build(job, "litert", "fp32")), torch.randn(40, 3, 1, 9, 12)
    with ThreadPoolExecutor(4) as pool:
        for got, images in zip(pool.map(run, batches), batches, strict=True):
            torch.testing.assert_close(map_leaves(torch.from_numpy, got), job.model(images), atol=1e-5, rtol=1e-4)
    out, err = capfd.readouterr()
    assert run.precision == "fp32" and not out and all(line.startswith("Converting") for line in err.splitlines())
    assert "jax" not in sys.modules


def test_int8_is_all_on_xnnpack_and_is_timed_from_and_to_its_own_layout_and_type(job, capfd):
    artefact = runtimes.build(job, "litert", "int8")
    engine, images = artefact.load(), job.example.numpy()
    assert "%|" not in capfd.readouterr().err
    assert engine.precision == "int8" and 1e-5 < error(engine.run(images)[0], job.outputs["maps"]) < 0.1
    call = engine.timed_call(images)
    maps = call()[0]
    assert (maps.shape, maps.dtype) == ((2, 7, 10, 12), np.int8)
    images[:] = 0  # they were prepared before the call
    np.testing.assert_array_equal(call()[0], maps)
    opened = interpreter(model_path=artefact.path)
    (delegate,) = (op for op in opened._get_ops_details() if op["op_name"] == "DELEGATE")
    assert set(delegate["outputs"]) == {output["index"] for output in opened.get_output_details()}


def test_a_conversion_is_reused_only_for_the_same_code_and_weights(job, tmp_path, monkeypatch):
    def fail(*_):
        raise RuntimeError("converted again")

    runtimes.build(job, "litert", "fp32")
    monkeypatch.setattr(import_module("compress.runtimes.tflite_source"), "_convert", fail)
    compress.compile(job.model, job.example, "litert")
    with (
        job.model.stem.register_forward_hook(lambda *call: call[2].relu()),
        pytest.raises(runtimes.Unsupported) as code,
    ):
        compress.compile(job.model, job.example, "litert")
    job.model.stem.bias.data[0] += 1
    with pytest.raises(runtimes.Unsupported) as weights:
        compress.compile(job.model, job.example, "litert")
    assert code.match("litert cannot take this model: converted again") and weights.match("converted again")


def test_only_the_layers_that_cost_the_answers_stay_in_float(tmp_path):
    model, images, fresh = network(outlier=True), torch.randn(32, 3, 8, 8), torch.randn(64, 3, 8, 8)
    job = Job(model, X, tmp_path, calibration=images, keep_answers=False)
    assert decibels(job.compiled("litert", runtimes.build(job, "litert", "int8"))(fresh), model(fresh)) < 6
    run = compress.compile(model, X, "litert", "int8", calibration=[images])
    assert run.precision == "int8" and decibels(run(fresh), model(fresh)) > 15
    spared = {name.partition(":")[0] for name in run.agreement.float_layers}  # each is named after its fused ReLU
    assert {"3", "5"} <= spared and not spared & {"1", "7", "9"}


def test_an_export_runs_by_its_own_names_and_holds_its_card(job):
    compress.export(job.model, "model.tflite", job.example, format="litert")
    content = Path("model.tflite").read_bytes()
    got = interpreter(model_content=content).get_signature_runner()(images=job.example.permute(0, 2, 3, 1).numpy())
    assert error(got["first_9"].transpose(0, 3, 1, 2), leaves(job.outputs)[-1]) < 1e-5
    model = import_module("ai_edge_litert.tools.flatbuffer_utils").read_model_from_bytearray(content)
    (card,) = (
        json.loads(bytes(model.buffers[each.buffer].data)) for each in model.metadata if each.name == b"compress"
    )
    assert card["class_names"] == ["é", "b"] and card["preprocess"]["std"] == [0.25]


@pytest.mark.skipif(sys.platform != "linux", reason="the bare environment is made of links")
def test_it_is_packed_by_default_and_timed_with_its_own_library_alone(job, tmp_path, monkeypatch):
    monkeypatch.setitem(RUNTIMES, "litert", AS_SHIPPED)
    for other in ("native", "openvino"):
        monkeypatch.setitem(RUNTIMES, other, RUNTIMES[other]._replace(default=False))
    write_pack({"red\x1b[31m": job.model}, TimingConfig(batch=2), None, (), Path("bench.pyz"))
    (bare := tmp_path / "bare").mkdir()
    for name in ("numpy", "ai_edge_litert"):
        for path in Path(import_module(name).__file__).parents[1].glob(f"{name}*"):
            (bare / path.name).symlink_to(path)
    python = Path(sys.base_prefix, "bin", f"python3.{sys.version_info.minor}")
    subprocess.run([python, "-m", "venv", "--without-pip", "there"], check=True)
    command = ["there/bin/python", "bench.pyz", "--out", "there.json", "--seconds", "0.1"]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(bare)})
    there = results.read(Path("there.json"))
    assert [timing.runtime for timing in there.timings if timing.samples_ms] == ["litert"]
    assert "ai-edge-litert" in there.machine.libraries and "torch" not in there.machine.libraries
    assert rb"red\x1b[31m, litert, fp32: " in printed and b"\x1b" not in printed


def test_listing_the_runtimes_imports_none_of_its_libraries():
    code = "import sys, compress.runtimes as r; print('litert' in r.default_peers(), 'ai_edge_litert' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split() == ["True", "False"]


def test_without_its_converter_the_extra_is_named(job, monkeypatch):
    monkeypatch.setattr(runtimes, "find_spec", lambda name: name != "litert_torch")
    with pytest.raises(runtimes.Unsupported, match=r"needs litert_torch.*pip install .\.\[litert\]"):
        runtimes.build(job, "litert", "fp32")


def test_the_cache_drops_the_entries_that_were_used_longest_ago(tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path)
    for age, name in enumerate("ab"):
        cached("models", name, lambda path: Path(path).write_bytes(bytes(1000)), 2500)
        os.utime(tmp_path / "models" / name, (age, age))
    assert cached("models", "a", pytest.fail, 2500) == bytes(1000)
    cached("models", "c", lambda path: Path(path).write_bytes(bytes(1000)), 2500)
    assert sorted(path.name for path in (tmp_path / "models").iterdir()) == ["a", "c"]


class Conditional(nn.BatchNorm2d):
    def forward(self, x, condition):
        return super().forward(x)


class Conditioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 4, 1), Conditional(4)

    def forward(self, x):
        return self.norm(self.conv(x), None)


def test_a_model_that_folding_breaks_is_converted_as_it_is(tmp_path):
    job = Job(Conditioned(), torch.randn(1, 3, 4, 4), tmp_path)
    assert import_module("compress.runtimes.tflite_source")._simplified(job) is job.model
