"""Exports that state their preprocessing, take in the decoding, and open as models."""

import json
import shutil
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import compress
from compress.card import Card, Preprocess, set_card
from compress.deploy.opening import open_export
from compress.tasks.answers import peaks
from tests.helpers import colours, needs_native, picture

needs_litert = pytest.mark.skipif(not find_spec("litert_torch"), reason="needs the extra [litert]")
needs_cc = [needs_native, pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")]


def brightest():
    """It labels all of `colours` rightly."""
    model = nn.Sequential(nn.Conv2d(3, 3, 1, bias=False), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model[0].weight.data = torch.eye(3)[:, :, None, None]
    set_card(model, Card(trained="all", class_names=("0", "1", "2"), preprocess=Preprocess(size=(16, 16))))
    return model.eval()


@pytest.mark.parametrize(
    ("format", "out", "precision"),
    [
        ("openvino", "m", "fp32"),
        ("openvino", "m.xml", "int8"),
        pytest.param("python", "m", "int8", marks=needs_cc),
    ],
)
def test_an_export_is_scored_and_timed_as_it_is(cli, format, out, precision):
    settings = {"precision": precision, "calibration": [3 * torch.randn(8, 3, 16, 16)], "target": "host"}
    compress.export(brightest(), out, format=format, **settings)
    scored = cli("eval", out, "--data", colours())
    assert (scored["top1"], scored["params"], scored["macs"]) == (100, 9, 9 * 16 * 16)
    assert cli("predict", out, picture(Path("green.png"), (0, 200, 0)))["predictions"][0]["label"] == "1"
    (timing,) = cli("bench", out, "--seconds", 0.05, "--data", colours())["models"][0]["latency"]
    assert (timing["runtime"], timing["precision"]) == (scored["runtime"], scored["precision"])
    assert "only on" in cli.error("eval", out, "--data", colours(), "--runtime", "torch")
    assert "is an export" in cli.error("swap", "--method", "l1", "--model", out)


@needs_cc[0]
@needs_cc[1]
def test_a_strangers_machine_code_needs_trust(cli):
    compress.export(brightest(), "c", format="c")
    with Path("c/libmodel.so").open("ab") as library:
        library.write(b"changed")
    assert "--trust-code" in cli.error("eval", "c", "--data", colours())
    assert cli("eval", "c", "--data", colours(), "--trust-code")["top1"] == 100


@pytest.mark.parametrize(
    ("format", "out", "precision", "one_label"),
    [
        ("onnx", "m.onnx", "fp32", False),
        ("onnx", "m.onnx", "int8", True),
        ("openvino", "m", "fp32", True),
        pytest.param("litert", "m.tflite", "int8", True, marks=needs_litert),
    ],
)
def test_a_graph_decodes_its_own_maps(format, out, precision, one_label):
    model, images = (
        nn.Sequential(nn.Conv2d(3, 6, 2, 2), nn.MaxPool2d(3, 2, 1), nn.Conv2d(6, 6, 1)),
        torch.randn(8, 3, 32, 48),
    )
    preprocess = Preprocess(size=(32, 48), fit="letterbox")
    set_card(model, Card(task="detect", class_names=("a", "b"), preprocess=preprocess, one_label_per_box=one_label))
    compress.export(model, out, format=format, precision=precision, calibration=[images], decode=True)
    opened = open_export(Path(out))
    (maps,), (boxes,) = opened.engine.run(images[:1].numpy())
    wanted = peaks(maps, one_label=one_label)
    assert opened.precision == precision and len(wanted) > 5 and not boxes[len(wanted) :].any()
    assert np.abs(boxes[: len(wanted), None] - wanted).max(axis=2).min(axis=0).max() < 1e-4  # equal scores may swap
    torch.testing.assert_close(opened(images[:3]), model(images[:3]), atol=0.1, rtol=0)


def test_a_file_states_its_preprocessing():
    compress.export(brightest(), "m.onnx")
    facts = json.loads({entry.key: entry.value for entry in onnx.load("m.onnx").metadata_props}["compress.export"])
    assert Preprocess(**facts["preprocess"]) == Preprocess(size=(16, 16))
    assert all(word in " ".join(facts["steps"]) for word in ("RGB", "16 x 16", "Pillow's BILINEAR", "0.485"))
    with pytest.raises(compress.UserError, match="detector"):
        compress.export(brightest(), "n.onnx", decode=True)


def test_a_module_of_ones_own_is_exported_with_its_own_normalisation():
    compress.export(nn.Conv2d(1, 2, 1), "m.onnx", torch.zeros(1, 1, 8, 8), mean=0.3, std=0.2)
    facts = json.loads({entry.key: entry.value for entry in onnx.load("m.onnx").metadata_props}["compress.export"])
    assert Preprocess(**facts["preprocess"]) == Preprocess(size=(8, 8), fit="letterbox", mean=(0.3,), std=(0.2,))
