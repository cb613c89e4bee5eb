import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models import GoogLeNetOutputs

from compress.card import Preprocess
from compress.data.dataset import Sample
from compress.tasks import recipe_for, task_of
from compress.tasks.answers import labelled
from compress.tasks.classify import Classify

RECIPE = recipe_for("classify", label_smoothing=0)
TARGETS = torch.tensor([0, 1, 1])


def task(channels=3):
    samples = [Sample(name, np.full((8, 8, channels), 51, np.uint8), name) for name in ("no", "yes", "yes")]
    return Classify(samples, ["no", "yes"], Preprocess(size=(8, 8), mean=(0,) * channels, std=(1,) * channels), True)


def loss(outputs, teacher=None):
    return task().loss(lambda _: outputs, None, TARGETS, RECIPE, teacher).item()


@pytest.mark.parametrize("shape", [(3, 1), (3,)])
def test_one_logit_is_two_classes(shape):
    logits, teacher, binary = torch.tensor([-2.0, 3.0, -1.0]), torch.tensor([-1.0, 1.0, 2.0]), task()
    hard = F.binary_cross_entropy_with_logits(logits, TARGETS.float()).item()
    assert loss(logits.view(shape)) == pytest.approx(hard)
    taught, learnt = (torch.distributions.Bernoulli(logits=x / 2) for x in (teacher, logits))
    soft = 4 * torch.distributions.kl_divergence(taught, learnt).mean().item()
    assert loss(logits.view(shape), teacher.view(shape)) == pytest.approx(0.3 * hard + 0.7 * soft, rel=1e-5)
    predictions = binary.interpret(logits.view(shape))
    assert binary.score(predictions)["top1"] == pytest.approx(200 / 3)
    answer = labelled(predictions[1].numpy(), binary.classes)
    assert (answer["label"], answer["score"]) == ("yes", pytest.approx(logits[1].sigmoid().item()))


@pytest.mark.parametrize(
    "pack",
    [
        lambda main, early: GoogLeNetOutputs(main, None, early),
        lambda main, early: (main, torch.ones(3, 7), [early]),
        lambda main, early: {"aux": early, "out": main},
    ],
)
def test_auxiliary_logits_add_their_own_loss(pack):
    main, early = torch.randn(2, 3, 2)
    wanted = F.cross_entropy(main, TARGETS) + 0.3 * F.cross_entropy(early, TARGETS)
    assert loss(pack(main, early)) == pytest.approx(wanted.item())


@pytest.mark.parametrize("channels", [1, 4, 6])
def test_batches_have_the_models_channels(channels):
    recipe = recipe_for("classify", jitter=0.1)
    images, _ = task(channels).batch(torch.arange(3), recipe, 0, torch.Generator(), torch.device("cpu"))
    assert images.shape == (3, channels, 8, 8) and (images[:, :, 4, 4] - 0.2).abs().max() < 0.04


@pytest.mark.parametrize(
    ("ending", "task"),
    [
        ([nn.Sigmoid()], "imitate"),
        ([nn.Sigmoid(), nn.Flatten(0)], "imitate"),
        ([nn.Sigmoid(), nn.Linear(1, 1)], "classify"),
    ],
)
def test_a_lone_probability_is_not_taken_for_a_logit(ending, task):
    model = nn.Sequential(nn.Flatten(), nn.Linear(12, 1), *ending)
    assert task_of(model, torch.zeros(1, 3, 2, 2)).name == task
