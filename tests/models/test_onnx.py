import json
import pickle
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn

import compress
from compress.card import card_of, preprocess_of
from compress.graph.trace import trace
from compress.models.onnx_file import original_proto
from compress.models.onnx_graph import session_of
from compress.outputs import leaves


class Varied(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.SiLU())
        self.acts = nn.Sequential(nn.ReLU6(), nn.Hardswish(), nn.GELU(), nn.LeakyReLU(0.1), nn.PReLU(8), nn.Mish())
        self.norms = nn.Sequential(nn.GroupNorm(2, 8), nn.ReflectionPad2d(1), nn.Conv2d(8, 8, 3, groups=8))
        self.up = nn.Sequential(nn.ConvTranspose2d(8, 8, 2, 2), nn.InstanceNorm2d(8), nn.PixelShuffle(2))
        self.last = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8))
        self.head = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4))

    def forward(self, x):
        x = self.norms(self.acts(self.stem(x)))
        batch, _, height, width = x.shape
        first, second = x.chunk(2, 1)
        x = torch.cat([F.max_pool2d(first, 3, 1, 1), F.avg_pool2d(second, 3, 1, 1)], 1)
        x = x.view(batch, 2, 4, height, width).transpose(1, 2).reshape(batch, 8, height, width)
        x = self.last(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2) * 0.5
        mask = F.interpolate(self.up(x), size=(height, width), mode="bilinear") + x[:, :2]
        scores = F.interpolate(x, scale_factor=2.0).flatten(2).softmax(1)
        return self.head(x.mean((2, 3)).view(batch, -1)), mask, scores


def exported(model, example, name="m.onnx", **options):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model.eval(), (example,), name, input_names=["x"], **{"dynamo": False} | options)
    return name


def written(body, signature="(float[1,2,6,6] x) => (float[a,b,c,d] y)", opset=17, **metadata):
    proto = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}, "own": 1]> g {signature} {{{body}}}')
    weight = np.random.default_rng(0).standard_normal((2, 2, 3, 3), np.float32)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    onnx.helper.set_model_props(proto, metadata)
    onnx.save(proto, "m.onnx")
    return "m.onnx"


def on_onnx_runtime(name, x):
    return [torch.from_numpy(each) for each in session_of(Path(name).read_bytes()).run(None, {"x": x.numpy()})]


def assert_close(found, wanted):
    torch.testing.assert_close(leaves(found), leaves(wanted), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dynamo", [False, True])
def test_a_file_from_either_exporter_computes_and_traces_as_its_module_does(dynamo):
    if dynamo:
        pytest.importorskip("onnxscript")
    module, x = Varied(), torch.randn(3, 1, 12, 16)
    model = compress.create(exported(module, x[:1], dynamo=dynamo))
    assert (model.unsupported, model.in_pieces, card_of(model).trained) == (None, False, "all")
    assert_close(model(x), module(x))
    assert compress.count(model, x).macs == compress.count(module, x).macs

    def functions(network):
        kinds = ("act", "unary", "conv", "conv_transpose", "linear", "group_norm", "layer_norm", "upsample", "unknown")
        return Counter((op.kind, op.attrs.get("function")) for op in trace(network, x).ops if op.kind in kinds)

    assert functions(model) == functions(module)


def test_padding_that_is_worked_out_from_the_size_is_plain_padding():
    module, x = timm.layers.Conv2dSame(3, 4, 3, stride=2), torch.randn(1, 3, 8, 8)
    model = compress.create(exported(module, x))
    assert [op.kind for op in trace(model, x).ops] == ["input", "pad", "conv"]
    assert_close(model(x), module(x))


class Decoding(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.Conv1d(1, 1, 3, padding=1)

    def forward(self, x):
        pooled = x[:, :, :1].amax(3, keepdim=True).squeeze(-1).transpose(1, 2)
        y = x * self.attention(pooled).transpose(1, 2).unsqueeze(-1)
        y[:, :2] = y[:, :2].sigmoid() * 2
        return y


@pytest.mark.parametrize("axes", [None, {"x": {0: "batch", 2: "height", 3: "width"}}])
def test_squeezes_and_assignments_to_slices_reach_native(axes):
    pytest.importorskip("halide")
    module, x = Decoding(), torch.randn(2, 4, 5, 6)
    model = compress.create(exported(module, x[:1], dynamic_axes=axes), size=(5, 6))
    assert_close(model(x), module(x))
    assert_close(torch.from_numpy(compress.compile(model, x[:1], "native")(x.numpy())), module(x))


def test_open_sides_take_any_size_and_fixed_ones_refuse_another():
    module, x = Varied(), torch.randn(2, 1, 20, 8)
    axes = {"x": {0: "batch", 2: "height", 3: "width"}}
    model = compress.create(exported(module, torch.zeros(1, 1, 12, 12), dynamic_axes=axes), size="20x8")
    assert (preprocess_of(model).size, model.unsupported) == ((20, 8), None)
    assert_close(pickle.loads(pickle.dumps(model))(x), module(x))
    with pytest.raises(compress.UserError, match="takes only 1×12×12"):
        compress.create(exported(module, torch.zeros(1, 1, 12, 12)), size=16)


@pytest.mark.parametrize(
    "body",
    [
        'y = Conv<auto_pad="SAME_LOWER", strides=[2,2]>(x, w)',
        "y = Conv<pads=[0,1,2,0], dilations=[2,1]>(x, w)",
        "y = ConvTranspose<strides=[2,2], pads=[1,1,1,1], output_padding=[1,0]>(x, w)",
        'y = MaxPool<kernel_shape=[3,3], strides=[2,2], auto_pad="SAME_UPPER">(x)',
        "y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x)",
        "s = Constant<value_floats=[1.0,1.0,2.0,3.0]>() y = Resize(x, , s)",
        's = Constant<value_ints=[1,2,9,4]>() y = Resize<mode="cubic">(x, , , s)',
        "a = Constant<value_ints=[4]>() b = Constant<value_ints=[-99]>() c = Constant<value_ints=[3]>() "
        "d = Constant<value_ints=[-2]>() y = Slice(x, a, b, c, d)",
        "i = Constant<value_ints=[-1,0,0]>() y = Gather<axis=1>(x, i)",
        "h = SpaceToDepth<blocksize=2>(x) g = HardSigmoid(h) y = DepthToSpace<blocksize=2>(g)",
        "h = ReduceL2<axes=[1]>(x) y = Div(x, h)",
    ],
)
def test_operators_match_onnx_runtime(body):
    model, x = compress.create(name := written(body)), torch.randn(1, 2, 6, 6)
    assert model.unsupported is None
    assert_close(model(x), on_onnx_runtime(name, x))


def test_an_old_opset_upsamples():
    name = written("s = Constant<value=float[4]{1,1,2,2}>() y = Upsample(x, s)", opset=9)
    model, x = compress.create(name), torch.randn(1, 2, 6, 6)
    assert model.unsupported is None and model(x).equal(F.interpolate(x, scale_factor=2))


def test_a_graph_that_is_tied_to_its_batch_size_runs_others_in_pieces():
    name = written("h = ReduceMean<axes=[0]>(x) y = Add(x, h)", "(float[2,2,6,6] x) => (float[2,2,6,6] y)")
    x = torch.randn(4, 2, 6, 6)
    assert_close(compress.create(name)(x), torch.cat([on_onnx_runtime(name, pair)[0] for pair in x.split(2)]))


@pytest.mark.parametrize(
    ("body", "operator"),
    [
        ("h = Conv(x, w) y = LRN<size=3>(h)", "LRN"),
        (
            "s = Constant<value_float=0.1>() h = Conv(x, w) q = QuantizeLinear(h, s) y = DequantizeLinear(q, s)",
            "QuantizeLinear",
        ),
    ],
)
def test_an_operator_that_pytorch_lacks_runs_on_onnx_runtime_and_is_named(body, operator):
    model, x = compress.create(name := written(body)), torch.randn(1, 2, 6, 6)
    assert_close(model(x), on_onnx_runtime(name, x))
    assert operator in model.unsupported and compress.count(model, x).macs == 2 * 4 * 4 * 18
    with pytest.raises(compress.UserError, match=operator):
        compress.compile(model, x, "native")


def test_a_graph_that_converts_wrongly_is_left_to_onnx_runtime():
    name, x = written("y = Softmax<axis=1>(x)", opset=11), torch.randn(1, 2, 6, 6)  # over all the later axes, then
    assert_close(compress.create(name)(x), on_onnx_runtime(name, x))


def test_the_users_own_file_is_offered_only_while_it_is_the_model():
    model = compress.create(written("y = Conv(x, w)"))
    assert original_proto(model, (1, 2, 6, 6)) == onnx.load("m.onnx")
    assert original_proto(model, (4, 2, 6, 6)) is None
    nn.init.zeros_(next(model.parameters()))
    assert original_proto(model) is None


@pytest.mark.parametrize("route", ["beside", "above", "absolute", "link"])
def test_external_data_is_read_only_from_the_files_own_folder(route):
    proto, x = onnx.load(written("y = Conv(x, w)")), torch.randn(1, 2, 6, 6)
    Path("in").mkdir()
    onnx.save(proto, "in/m.onnx", save_as_external_data=True, location="w.data", size_threshold=0)
    if route == "beside":
        assert_close(compress.create("in/m.onnx")(x), on_onnx_runtime("m.onnx", x))
        return
    outside = Path("in/w.data").rename("w.data").absolute()
    if route == "link":
        Path("in/w.data").symlink_to(outside)
    else:
        proto.graph.initializer[0].external_data[0].value = "../w.data" if route == "above" else str(outside)
        Path("in/m.onnx").write_bytes(proto.SerializeToString())
    with pytest.raises(compress.UserError, match="damaged"):
        compress.create("in/m.onnx")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Path("m.onnx").write_bytes(b""), "damaged"),
        (lambda: Path(written("y = Conv(x, w)")).write_bytes(Path("m.onnx").read_bytes()[:99]), "damaged"),
        (lambda: written("y = own.Magic(x)"), "Magic"),
        (lambda: written("y = Relu(x)", "(float[1,8,8,3] x) => (float[1,8,8,3] y)"), "channels×height×width"),
        (lambda: written("y = Relu(x)", "(float[1,3,99999,8] x) => (float[1,3,a,8] y)"), "too large"),
        (lambda: written("y = Add(x, z)", "(float[1,3,8,8] x, float[1] z) => (float[1,3,8,8] y)"), "2 inputs"),
        (lambda: written("y = Relu(x)", compress="[1"), "malformed"),
        (lambda: written("y = Relu(x)", compress='{"preprocess": {"size": [6, 6], "crop": 0}}'), "crop"),
    ],
)
def test_a_bad_file_gets_one_message(make, message):
    make()
    with pytest.raises(compress.UserError, match=f"m.onnx.*{message}"):
        compress.create("m.onnx")


def test_metadata_of_version_1_keeps_its_preprocessing():
    body, signature = "h = GlobalAveragePool(x) y = Flatten(h)", "(float[n,3,h,w] x) => (float[n,3] y)"
    card = {"task": "classify", "class_names": ["a", "b", "c"], "preprocess": {"size": [8, 12], "crop": 0.9}}
    found = card_of(compress.create(written(body, signature, compress=json.dumps(card))))
    assert (found.class_names, found.preprocess.size, found.preprocess.resize) == (("a", "b", "c"), (8, 12), "fit")
    with pytest.raises(compress.UserError, match="2 names"):
        compress.create(written(body, signature, compress=json.dumps(card | {"class_names": ["a", "b"]})))
