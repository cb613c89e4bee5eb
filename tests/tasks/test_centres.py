import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import compress
from compress.card import Preprocess, update_card
from compress.data.dataset import Box, Sample
from compress.tasks import recipe_for
from compress.tasks.centre_losses import focal, losses
from compress.tasks.centres import decode, encode
from compress.tasks.detect import Detect
from compress.training.loop import Trainer


def perfect(targets):
    shapes = torch.zeros(len(targets.centres), 4, *targets.centres.shape[2:])
    shapes[targets.image, :, targets.cell[:, 1], targets.cell[:, 0]] = torch.cat([targets.extent, targets.offset], 1)
    return torch.cat([targets.centres.logit(1e-6), shapes], dim=1)


cells = st.tuples(st.integers(0, 23), st.integers(0, 15))
objects = st.tuples(cells, st.floats(0.01, 0.99), st.floats(1, 60), st.floats(1, 60), st.integers(0, 2))


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(objects, min_size=1, max_size=6, unique_by=lambda each: each[0]))
def test_decoding_inverts_encoding(drawn):
    centres = torch.tensor([[4 * (x + offset), 4 * (y + 1 - offset)] for (x, y), offset, *_ in drawn])
    half, labels = torch.tensor([each[2:4] for each in drawn]) / 2, torch.tensor([each[4] for each in drawn])
    corners = torch.cat([centres - half, centres + half], dim=1)
    found = decode(perfect(encode(corners[None], labels[None], 3, (64, 96))))[0]
    found = found[found[:, 4] > 0.9999]
    distances = torch.cdist(torch.cat([corners, labels[:, None]], 1).double(), found[:, [0, 1, 2, 3, 5]].double())
    assert len(found) == len(drawn) and distances.amin(dim=1).max() < 1e-3


def test_each_loss_by_hand():
    """A box of 4×4 cells centred at (0.75, 0.25), on a map of 1×3 cells whose outputs are all 0."""
    targets = encode(torch.tensor([[[-5.0, -7, 11, 9]]]), torch.tensor([[0]]), 1, (4, 12))
    terms = losses((torch.zeros(1, 5, 1, 3), torch.zeros(1, 1, 1, 3)), targets)
    unit = 0.5**2 * math.log(2)  # of either kind of cell at p = 0.5; σ is 0.75 × 4 / 6 = 0.5
    wanted = {"centre": unit * (1 + (1 - math.exp(-2)) ** 4 + (1 - math.exp(-8)) ** 4), "foreground": 3 * unit}
    assert {name: term.item() for name, term in terms.items()} == pytest.approx(wanted | {"size": 8, "offset": 1})
    assert targets.foreground.flatten().tolist() == [1, 1, 0]  # 3σ at α = 0.95 is 1.9 cells
    assert focal(torch.tensor([3.0]).log(), torch.ones(1)).item() == pytest.approx(-(0.25**2) * math.log(0.75))


@pytest.mark.parametrize("box_loss", ["l1", "giou"])
def test_an_empty_batch_with_extreme_half_logits_is_finite_and_costs(box_loss):
    targets = encode(torch.zeros(1, 1, 4), torch.tensor([[-1]]), 1, (8, 8))
    cost = {x: sum(losses((torch.full((1, 5, 2, 2), x).half(),), targets, box_loss).values()) for x in (-100.0, 100.0)}
    assert cost == pytest.approx({-100.0: 0, 100.0: 400})


def bright_box(size):
    image = torch.zeros(150, 300, dtype=torch.uint8)
    image[60:78, 90:120] = 255
    sample = Sample("a", image.numpy(), boxes=(Box("x", (90, 60, 120, 78)),))
    return Detect([sample], ["x"], Preprocess(size=size, fit="letterbox"), mirror=True)


def test_boxes_come_back_in_the_original_pixels():
    task = bright_box((96, 96))
    targets = encode(task.objects[0][None, :, :4], task.objects[0][None, :, 4].long(), 1, (96, 96))
    (rows,) = task.in_originals(task.interpret(perfect(targets)))
    (found,) = rows[rows[:, 4] > 0.5]
    assert found[:4] == pytest.approx([90, 60, 120, 78], abs=0.1)


def test_targets_follow_the_augmented_image_and_training_ends_on_whole_frames():
    task, recipe = bright_box((160, 320)), recipe_for("detect", epochs=2, zoom=(0.8, 1.2))
    for epoch, size in (0, (8, 3, 128, 128)), (1, (8, 3, 160, 320)):
        images, targets = task.batch(torch.zeros(8, dtype=int), recipe, epoch, torch.Generator(), torch.device("cpu"))
        assert images.shape == size and len(targets.image)
        for image, centre in zip(targets.image, 4 * (targets.cell + targets.offset), strict=True):
            assert ((images[image, 0] > 0).nonzero().float().mean(0).flip(0) + 0.5 - centre).abs().max() < 1


def test_crowded_frames_are_scored_and_predicted_whole():
    corners = [(x, y, x + 8, y + 8) for x in range(0, 180, 12) for y in range(0, 180, 12)]
    image, preprocess = torch.zeros(512, 512, dtype=torch.uint8).numpy(), Preprocess(size=(512, 512), fit="letterbox")
    maps = perfect(encode(torch.tensor([corners]).float(), torch.zeros(1, 225).long(), 1, (512, 512)))
    task = Detect([Sample("a", image, boxes=tuple(Box("x", box) for box in corners))], ["x"], preprocess, False)
    scores = task.score(task.interpret(maps))
    assert [scores["map50"], scores["map_voc"]] == pytest.approx([100, 100]) and decode(maps).shape[1] == 100
    task, outputs = Detect([Sample("a", image)] * 2, ["x"], preprocess, False), iter([maps, torch.full_like(maps, -9)])
    assert (task.predict(lambda _: next(outputs))[..., 4] > 0.3).sum(dim=1).tolist() == [225, 0]


def crowd(count=6):
    """In each image, 19 common objects along the top and a rare one in the far corner."""
    boxes = (*(Box("common", (8 * x, 0, 8 * x + 8, 12)) for x in range(19)), Box("rare", (300, 300, 308, 312)))
    sample = Sample("a", torch.zeros(320, 320, dtype=torch.uint8).numpy(), boxes=boxes)
    return Detect([sample] * count, ["common", "rare"], Preprocess(size=(320, 320), fit="letterbox"), mirror=False)


@pytest.mark.parametrize(("balance", "share"), [(0, 1 / 20), (1, 1 / 2)])
def test_a_rare_class_gets_its_share_of_the_windows(balance, share):
    task = crowd()
    chosen = task._one_of_each(task.objects[0].expand(4000, -1, -1), balance, torch.Generator().manual_seed(0))
    assert chosen[:, 4].mean().item() == pytest.approx(share, rel=0.15)


def test_crowded_images_go_in_smaller_batches_unless_a_size_is_given():
    assert crowd().batch_size(recipe_for("detect")) == 4
    assert crowd().batch_size(recipe_for("detect", batch_size=16)) == 16
    assert bright_box((96, 96)).batch_size(recipe_for("detect")) == 16


def test_only_an_untrained_head_starts_at_the_median_box():
    for trained, wanted in ("none", [2, 3]), ("all", [4, 4]):
        model = compress.create("tcpd-compressed", 2, 320)
        update_card(model, trained=trained)
        Trainer(model, crowd(), recipe_for("detect"))
        assert model.head.bias[-4:-2].tolist() == wanted


def test_crowded_whole_frames_go_in_thinner_batches():
    task, indices = crowd(), torch.zeros(20, dtype=int)
    images, _ = task.batch(indices, recipe_for("detect"), 29, torch.Generator(), torch.device("cpu"))
    assert images.shape == (math.ceil(20 * (128 / 320) ** 2), 3, 320, 320)


def test_large_objects_do_not_outweigh_the_rest_in_the_foreground_loss():
    large, recipe = bright_box((640, 1280)), recipe_for("detect")
    drawn = encode(large.objects[0][None, 1:, :4], torch.zeros(1, 1).long(), 1, (640, 1280)).foreground.sum().item()
    assert large._foreground_weight(recipe) == pytest.approx(0.1 * 16 / drawn, rel=0.02)
    assert crowd()._foreground_weight(recipe) == 0.1
