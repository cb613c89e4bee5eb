"""When the model is an ONNX file, the peers run that file."""

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper

import compress
from compress import runtimes
from compress.deploy.export import export
from compress.runtimes.base import Job
from compress.runtimes.ort import ort
from tests.helpers import error

X = torch.randn(1, 3, 8, 10, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def model():
    """An old file: nameless nodes, weights as inputs, open sides, a denormal, and an operator that native lacks."""
    random = np.random.default_rng(0)
    weights = {"a": random.normal(size=(8, 3, 3, 3)), "b": random.normal(size=(4, 8, 1, 1))}
    weights["a"][0, 0, 0, 0] = 1e-40
    nodes = [
        helper.make_node("Conv", ["data", "a"], ["first"]),
        helper.make_node("LRN", ["first"], ["normed"], size=3),
        helper.make_node("Conv", ["normed", "b"], ["maps"]),
    ]
    shapes = {"a": (8, 3, 3, 3), "b": (4, 8, 1, 1), "data": ("n", 3, "h", "w"), "maps": ("n", 4, "y", "x")}
    *inputs, output = (helper.make_tensor_value_info(name, 1, shape) for name, shape in shapes.items())
    constants = [numpy_helper.from_array(values.astype(np.float32), name) for name, values in weights.items()]
    graph = helper.make_graph(nodes, "old", inputs, [output], constants)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 9)], ir_version=3), "old.onnx")
    return compress.create("old.onnx", size=(8, 10))


def wanted(file, images):
    return ort.InferenceSession(file).run(None, {"data": images.numpy()})[0]


def test_the_file_keeps_its_nodes_and_gets_fixed_shapes_and_no_denormals(model, tmp_path):
    graph = onnx.load(Job(model, X, tmp_path / "job").onnx).graph
    assert [node.output[0] for node in graph.node] == ["first", "normed", "maps"]
    assert [[side.dim_value for side in each.type.tensor_type.shape.dim] for each in graph.input] == [[1, 3, 8, 10]]
    assert numpy_helper.to_array(graph.initializer[0])[0, 0, 0, 0] == 0


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_the_peers_run_it_in_both_precisions(model, runtime):
    images = torch.randn(16, *X.shape[1:])
    for precision, tolerance in (("fp32", 1e-4), ("int8", 0.2)):
        run = compress.compile(model, X, runtime, precision, calibration=[images])
        assert run.precision == precision and error(run(images), wanted("old.onnx", images)) < tolerance


def test_an_export_of_it_takes_any_batch_and_pytorch_is_not_credited_with_it(model):
    export(model, "new.onnx")
    images = torch.randn(3, *X.shape[1:])
    assert error(wanted("new.onnx", images), wanted("old.onnx", images)) < 1e-6
    with pytest.raises(runtimes.Unsupported, match="LRN"):
        compress.compile(model, X, "torch")


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_file_that_is_in_int8_already_runs_as_it_is(model, runtime, precision):
    export(model, "int8.onnx", precision="int8", calibration=[torch.randn(16, *X.shape[1:])])
    run = compress.compile(compress.create("int8.onnx"), X, runtime, precision, calibration=[X])
    assert run.precision == "int8" and error(run(X), wanted("int8.onnx", X)) < 0.03
