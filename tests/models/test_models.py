import os
from pathlib import Path

import pytest
import timm
import torch
from torchvision.models import WeightsEnum

import compress
from compress.card import card_of, parse_size, preprocess_of
from compress.tasks.labels import class_names
from tests.helpers import TINY


@pytest.mark.parametrize(
    ("size", "form", "wanted"), [(64, None, "cifar"), (65, None, "imagenet"), (32, "imagenet", "imagenet")]
)
def test_small_inputs_default_to_the_cifar_form(size, form, wanted):
    assert card_of(compress.create("mobilenet-v1", 10, size, form=form)).source.form == wanted


@pytest.mark.parametrize("form", ["full", "no-ffm", "no-bsm"])
def test_tcpd_takes_rectangles(form):
    assert compress.create("tcpd-compressed", 3, "64x96", form=form)(torch.randn(2, 3, 64, 96)).shape == (2, 7, 16, 24)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("mobilenetv2",), "Did you mean 'mobilenet-v2'"),
        (("timm:resnet5O",), "timm has no model"),
        (("torchvision:nope",), "no classifier"),
        (("missing.py:make",), "not a file"),
        ((TINY.replace(":tiny", ":tyni"),), "no 'tyni'"),
        (("tcpd", 5, 100), "Try --size 96x96"),
        (("mobilenet-v1", 5, 5000), "sides from 1 to 4096"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(compress.UserError, match=message):
        compress.create(*arguments)


def test_sizes_put_the_height_first():
    assert parse_size("256X320") == (256, 320)


def test_a_zoo_model_brings_its_own_preprocessing():
    preprocess = preprocess_of(compress.create("timm:tf_mobilenetv3_small_100"))
    assert (preprocess.mean, preprocess.crop) == ((0.5, 0.5, 0.5), 0.875)


def test_a_new_head_starts_quiet():
    assert compress.create("mobilenet-v2", 5).classifier.weight.std() < 0.02


def test_weights_load_from_a_data_parallel_checkpoint():
    state = compress.create(TINY).state_dict()
    torch.save({"state_dict": {f"module.{key}": value for key, value in state.items()}, "epoch": 3}, "w.pt")
    torch.testing.assert_close(compress.create(TINY, weights="w.pt").state_dict(), state)
    with pytest.raises(compress.UserError, match="does not fit"):
        compress.create("tcpd-compressed", weights="w.pt")


def test_pickled_code_is_not_run():
    class Mkdir:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    torch.save(Mkdir(), "w.pt")
    with pytest.raises(compress.UserError, match="more than weights"):
        compress.create(TINY, weights="w.pt")
    assert not Path("ran").exists()


def test_a_failed_download_is_one_message(monkeypatch):
    def offline(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr(timm, "create_model", offline)
    with pytest.raises(compress.UserError, match="no route. Check the connection"):
        compress.create("mobilenet-v2", pretrained=True)


def test_torchvisions_pretrained_weights_fill_all_but_a_new_head(monkeypatch):
    source = compress.create("torchvision:mnasnet0_5")
    monkeypatch.setattr(WeightsEnum, "get_state_dict", lambda *_, **__: dict(source.state_dict()))
    model = compress.create("torchvision:mnasnet0_5", 3, pretrained=True)
    torch.testing.assert_close(model.layers.state_dict(), source.layers.state_dict())
    assert class_names(model) == ["0", "1", "2"]
    assert class_names(compress.create("torchvision:mnasnet0_5", pretrained=True))[1] == "goldfish"
