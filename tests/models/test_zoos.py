import math
import re

import pytest
import timm
import torch
from torch import nn
from torchvision import models

import compress
from compress.card import card_of, preprocess_of
from compress.models.zoos import _crop_share
from compress.tasks.labels import class_names


def serve(monkeypatch, state):
    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", lambda *_, **__: copy_of(state))


def copy_of(state):
    copied = state.copy()
    copied._metadata = state._metadata
    return copied


def serve_timm(monkeypatch, state):
    monkeypatch.setattr(timm.models._builder, "load_state_dict_from_hf", lambda *_, **__: dict(state))


def test_googlenet_keeps_its_own_input_transform_through_a_folder(monkeypatch):
    donor, x = models.googlenet(init_weights=False), torch.randn(4, 3, 64, 64)
    for module in donor.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        donor(x)
        serve(monkeypatch, donor.state_dict())
        compress.save(compress.create("torchvision:googlenet", size=64, pretrained=True), "m")
        torch.testing.assert_close(compress.load("m")(x), models.googlenet(weights="DEFAULT").eval()(x))


def test_densenets_weights_load_under_their_old_names(monkeypatch):
    state = models.densenet121().state_dict()
    wanted = state["features.denseblock1.denselayer1.conv1.weight"]
    for key in list(state):
        state[re.sub(r"(denselayer\d+\.(?:norm|conv))([12])", r"\1.\2", key)] = state.pop(key)
    serve(monkeypatch, state)
    model = compress.create("torchvision:densenet121", 3, pretrained=True)
    assert model.features.denseblock1.denselayer1.conv1.weight.equal(wanted)


def test_a_pretrained_file_that_lacks_a_layer_is_refused(monkeypatch):
    state = models.squeezenet1_1().state_dict()
    del state["features.0.bias"]
    serve(monkeypatch, state)
    with pytest.raises(compress.UserError, match="lacks 'features.0.bias'"):
        compress.create("torchvision:squeezenet1_1", 3, pretrained=True)
    state = timm.create_model("test_resnet").state_dict()
    del state["conv1.0.weight"]
    serve_timm(monkeypatch, state)
    with pytest.raises(compress.UserError, match="conv1.0.weight"):
        compress.create("timm:test_resnet", 3, pretrained=True)


@pytest.mark.parametrize(("classes", "trained"), [(None, "all"), (1000, "backbone")])
def test_only_the_zoos_own_head_is_called_trained(monkeypatch, classes, trained):
    name = "mobilenetv3_large_100.miil_in21k"
    serve_timm(monkeypatch, timm.create_model(name).state_dict())
    model = compress.create(f"timm:{name}", classes, 32, pretrained=True)
    assert (card_of(model).trained, class_names(model)[1]) == (trained, "1")


def test_timms_crop_mode_is_recorded(monkeypatch):
    monkeypatch.setattr(timm.models._registry._model_pretrained_cfgs["test_resnet"], "crop_mode", "squash")
    assert preprocess_of(compress.create("timm:test_resnet")).fit == "squash"


def test_torchvisions_resize_side_survives_being_stored_as_a_share():
    pairs = [(crop, resize) for crop in range(200, 620) for resize in range(crop, crop + 50)]
    assert [math.floor(crop / _crop_share(crop, resize)) for crop, resize in pairs] == [side for _, side in pairs]


@pytest.mark.parametrize("name", ["timm:test_resnet", "torchvision:squeezenet1_1", "tcpd-compressed"])
def test_any_network_takes_other_channels_and_keeps_them_in_its_folder(name):
    model, x = compress.create(name, 2, 32, channels=1, mean=0.3, std="0.2"), torch.randn(2, 1, 32, 32)
    compress.save(model, "m")
    again = compress.load("m")
    assert again(x).equal(model(x))
    assert (preprocess_of(again).mean, preprocess_of(again).std) == ((0.3,), (0.2,))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"channels": 1, "mean": "0.1,0.2"}, "2 values for 1 channels"),
        ({"std": 0}, "std"),
        ({"mean": "nan"}, "finite"),
        ({"mean": "grey"}, "must be numbers"),
        ({"mean": (123.7, 116.3, 103.5)}, "Divide by 255"),
        ({"channels": 0}, "1 to 1024 channels"),
    ],
)
def test_a_bad_input_is_named(options, message):
    with pytest.raises(compress.UserError, match=message):
        compress.create("timm:test_resnet", **options)
