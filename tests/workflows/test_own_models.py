"""Models that are neither built in nor labelled, from the swap to the export."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import compress
from compress.card import card_of
from compress.data.batches import images_in
from compress.outputs import leaves
from compress.store.folder import fingerprint
from compress.tasks.agreement import Agreement, points
from tests import own_models
from tests.helpers import ROOT, TINY, colours, error, needs_native

UNET = f"{own_models.__file__}:unet"
QUICK = "--runtime", "onnxruntime", "--seconds", 0.1


def images(count=30):
    Path("images").mkdir()
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 255, (count, 12, 20, 3), np.uint8)):
        Image.fromarray(pixels).save(f"images/{number}.png")
    return "images"


@torch.no_grad()
def agreement(model, original, inputs):
    return points(Agreement(original(inputs)).sums(model(inputs), original(inputs)))


def test_distilling_recovers_agreement_and_leaves_its_arguments_alone():
    model, loader = own_models.unet().train(), [{"mask": None, "image": torch.randn(8, 3, 16, 16)} for _ in range(8)]
    pruned = compress.swap(model, "l1", loader[0]["image"][:1], macs=0.5)
    before = fingerprint(model), fingerprint(pruned), torch.get_rng_state().tolist()
    small = compress.distil(pruned, model, iter(loader), epochs=4, learning_rate=0.01)
    assert before == (fingerprint(model), fingerprint(pruned), torch.get_rng_state().tolist())
    assert model.training and not hasattr(model, "compress_card")
    unseen = torch.randn(8, 3, 16, 16)
    assert agreement(small, model.eval(), unseen) > agreement(pruned.eval(), model, unseen) + 5


def test_distilling_harms_neither_batch_norm_nor_a_good_start():
    model, loader = own_models.unet(), [0.2 * torch.randn(8, 3, 16, 16) + 1 for _ in range(4)]
    pruned = compress.swap(model, "l1", loader[0][:1], macs=0.8, calibration=loader)
    small = compress.distil(pruned, model, loader, epochs=2, learning_rate=1e-5)
    assert fingerprint(small) != fingerprint(pruned)
    assert small.down[0][0][1].running_mean.equal(pruned.down[0][0][1].running_mean)
    assert fingerprint(compress.distil(pruned, model, loader, epochs=1, learning_rate=0.3)) == fingerprint(pruned)


def test_a_model_with_other_outputs_in_training_learns_those_of_eval():
    class Moody(nn.Conv2d):
        def forward(self, x):
            return [x] if self.training else {"maps": super().forward(x)}

    original, student, loader = Moody(3, 2, 1).eval(), Moody(3, 2, 1), [torch.randn(1, 3, 8, 8) for _ in range(10)]
    assert agreement(compress.distil(student, original, loader, epochs=10, learning_rate=0.1), original, loader[0]) > 99
    with pytest.raises(compress.UserError, match="same outputs"):
        compress.distil(Moody(3, 4, 1), original, loader)


@pytest.mark.parametrize(
    "batch",
    [
        lambda x: x,
        lambda x: x.numpy(),
        lambda x: [x, torch.ones_like(x)],
        lambda x: {"target": torch.ones_like(x), "img": x},
        lambda x: (tuple(x), ({"boxes": torch.ones(2, 4)}, {"boxes": torch.ones(0, 4)})),
        lambda x: [(image, {"boxes": torch.ones(1, 4)}) for image in x],
        lambda x: [{"image": image, "label": 1} for image in x],
    ],
)
def test_the_images_of_any_batch_are_found(batch):
    x = torch.randn(2, 3, 4, 6)
    assert images_in(batch(x), (3, 4, 6)).equal(x)


def test_ragged_images_are_fitted_whole():
    found = images_in(([torch.ones(3, 8, 8), torch.ones(3, 4, 6)], [0, 1]), (3, 4, 6))
    assert found.sum(dim=(1, 2, 3)).tolist() == pytest.approx([3 * 4 * 4, 3 * 4 * 6])
    with pytest.raises(compress.UserError, match="floats"):
        images_in(torch.ones(1, 3, 4, 6, dtype=torch.uint8), (3, 4, 6))


@needs_native
@pytest.mark.parametrize(("name", "channels", "side"), [("unet", 3, 16), ("yolo", 3, 32), ("grey", 1, 16)])
def test_from_the_library_to_native(name, channels, side):
    model, loader = getattr(own_models, name)(), [torch.randn(4, channels, side, side) for _ in range(2)]
    example = loader[0][:1]
    small = compress.distil(compress.swap(model, "l1", example, macs=0.7, calibration=loader), model, loader, epochs=1)
    compress.save(small, "small")
    loaded = compress.load("small")
    assert card_of(loaded).task == ("classify" if name == "grey" else "imitate")
    run = compress.compile(loaded, example, runtime="native")
    for found, wanted in zip(leaves(run(example.numpy())), leaves(small(example)), strict=True):
        assert error(found, wanted) < 1e-4


def test_a_result_of_the_library_is_reported(cli):
    model, example = own_models.grey(), torch.randn(1, 1, 16, 16)
    models = {"before": model, "after": compress.swap(model, "l1", example, macs=0.5)}
    settings = {"runtimes": "onnxruntime", "precisions": ["int8"], "calibration": [torch.randn(16, 1, 16, 16)]}
    result = compress.bench(models, example, seconds=0.1, out="result.json", **settings)
    assert all(timing.samples_ms for timing in result.timings) and len(result.timings) == 4
    (section,) = cli("report", "result.json")["sections"]
    assert [each["macs"] for each in section["results"][0]["models"]] == [
        compress.count(each, example).macs for each in models.values()
    ]


def test_the_manuals_example_runs(cli):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/own-model.md").read_text(), re.DOTALL)
    exec(example, names := {"__name__": "example"})
    exported = compress.create("runs/small.onnx")
    assert error(exported(names["example"])["mask"], names["small"](names["example"])["mask"]) < 1e-4
    assert cli("inspect", "runs/small")["macs"] <= 0.5 * compress.count(names["model"], names["example"]).macs


def test_a_segmenter_is_swapped_on_plain_images_and_sees_all_of_each(cli):
    data = "--data", images()
    found = cli("swap", "--model", UNET, "--size", 16, "--method", "l1", "--macs", 0.6, *data, "--epochs", 1, *QUICK)
    assert (found["metric"], found["before"]["agreement"]) == ("agreement", 100)
    assert 0 <= found["agreement"] < 100 and "agreement" in found["answer"]
    assert card_of(compress.load(found["out"], trust_code=True)).preprocess.fit == "letterbox"
    scored = cli("eval", found["out"], "--trust-code", "--original", UNET, *data, "--runtime", "torch")
    assert scored["agreement"] == pytest.approx(found["agreement"], abs=0.01)


def test_a_study_ignores_labels_that_its_model_cannot_use(cli):
    options = "--model", UNET, "--data", colours(count=16), "--methods", "l1", "--epochs", 1, "--out", "run", *QUICK
    study = 'size = 16\n[[variants]]\nmethod = "l1"\nmacs = 0.6\n'
    Path("study.toml").write_text(study)
    baseline, pruned = cli("run", "study.toml", *options)["models"]
    assert baseline["agreement"] == 100 > pruned["agreement"]
    assert "Agreement with the original" in Path("run/report/report.md").read_text()
    assert cli("run", "study.toml", *options)["models"][1]["fingerprint"] == pruned["fingerprint"]


def test_a_classifier_distilled_without_labels_keeps_its_classes(cli):
    compress.save(own_models.grey(), "grey", class_names=list("abcd"), example=torch.zeros(1, 1, 16, 16))
    cli(
        "swap",
        "--model",
        "grey",
        "--method",
        "l1",
        "--macs",
        0.6,
        "--data",
        images(),
        "--epochs",
        1,
        *QUICK,
        "--out",
        "out",
    )
    card = card_of(compress.load("out"))
    assert (card.task, card.class_names, card.preprocess.fit) == ("classify", tuple("abcd"), "crop")
    assert "--teacher" in cli.error("train", "grey", "--data", "images")
    assert "not trained" in cli.error("train", "mobilenet-v1", "--data", "images")


def test_a_narrow_network_takes_one_channel(cli):
    for model in ("mobilenet-v1", "mobilenet-v2", "tcpd-compressed", TINY):
        channels = 3 if model == TINY else 1
        assert (
            cli("inspect", model, "--size", 32, "--channels", channels, "--width", 0.25)["layers"][0]["inputs"]
            == channels
        )


class Written(nn.Module):
    """As detectors are often written: in place, and with a train() that returns nothing."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 4, 1))

    def train(self, mode=True):
        super().train(mode)

    def forward(self, x):
        x -= 0.5
        decoded = self.body(x).sigmoid()
        decoded[:, :2] *= 8
        return decoded


def test_a_frozen_model_that_writes_in_place_is_distilled_and_its_inputs_are_left_alone():
    model, inputs = Written().requires_grad_(False), torch.randn(16, 1, 8, 8)
    given = inputs.clone()
    pruned = compress.swap(model, "l1", given[:1], macs=0.5)
    with torch.inference_mode():
        small = compress.distil(pruned, model, given.split(4), epochs=5, learning_rate=0.01)
    compress.export(small, "small.onnx", given[:1])
    compress.save(small, "small", calibration=given.split(4))
    assert torch.equal(given, inputs)
    found, before, wanted = (each(inputs.clone()).detach() for each in (compress.load("small"), pruned, model))
    assert (found - wanted).square().mean() < 0.5 * (before - wanted).square().mean()


class Ending(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.conv, self.function = nn.Conv2d(3, 4, 1), function

    def forward(self, x):
        return self.function(self.conv(x))


@pytest.mark.parametrize(("ending", "cause"), [(torch.detach, "No gradient"), (list, "for each image")])
def test_outputs_that_cannot_be_learnt_are_refused(ending, cause):
    with pytest.raises(compress.UserError, match=cause):
        compress.distil(Ending(ending), Ending(ending), [torch.randn(2, 3, 4, 4)] * 2, epochs=1)


@pytest.mark.parametrize(
    "ending",
    [
        nn.AdaptiveAvgPool2d(7),
        nn.AdaptiveMaxPool2d((4, None)),
        nn.Upsample(scale_factor=1.5, mode="nearest-exact"),
        lambda x: nn.functional.interpolate(x, (x.shape[2] // 2, 3), mode="bilinear", antialias=True),
        lambda x: x.mean((2, 3)).squeeze(),
        lambda x: x[:, 0].mean((1, 2)).squeeze(),
    ],
)
def test_what_the_exporter_lacks_is_saved_and_reopens_for_any_batch(ending):
    with torch.inference_mode():
        model, inputs = nn.DataParallel(Ending(ending)), torch.randn(3, 3, 6, 10)
    compress.save(model, "own", example=inputs[:1])
    with torch.no_grad():
        assert error(compress.load("own")(inputs), model(inputs)) < 1e-5


def test_a_failed_export_prints_nothing(capfd):
    with pytest.raises(compress.UserError, match="rot90"):
        compress.export(Ending(lambda x: x.rot90(1, (2, 3))), "own.onnx", torch.randn(1, 3, 4, 4))
    assert not capfd.readouterr().out


def test_a_mask_is_not_taken_for_an_image():
    image, mask = torch.randn(1, 4, 6), torch.zeros(1, 4, 6)
    assert torch.equal(images_in((image, mask)), image[None])
    assert torch.equal(images_in({"mask": mask.expand(2, 4, 6), "image": torch.stack([image, image])})[1], image)


def test_class_names_need_an_order():
    model, example = Ending(lambda x: x[:, :2].mean((2, 3))), torch.randn(1, 3, 4, 4)
    compress.save(model, "numbered", example=example, class_names={1: "ant", 0: "bee"})
    assert card_of(compress.load("numbered")).class_names == ("bee", "ant")
    with pytest.raises(compress.UserError, match="in the order of the outputs"):
        compress.save(model, "unordered", example=example, class_names={"ant", "bee"})


@needs_native
def test_if_no_runtime_takes_a_model_each_gives_its_reason():
    model = Ending(lambda x: x.rot90(1, (2, 3)))
    with pytest.raises(compress.UserError, match=r"native runtime.*exported to ONNX"):
        compress.bench({"turned": model}, torch.randn(1, 3, 4, 4), runtimes=["native", "onnxruntime"])


def test_the_habits_of_pytorchs_own_functions_get_a_message():
    model, example = Ending(torch.relu), torch.randn(1, 3, 4, 4)
    with pytest.raises(compress.UserError, match="path before the example"):
        compress.export(model, example, "own.onnx")
    with pytest.raises(compress.UserError, match="the module itself"):
        compress.save(model.state_dict(), "own")
