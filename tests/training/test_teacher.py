import pytest
import torch

import compress
from compress.card import card_of, update_card
from compress.training.device import CPU
from compress.training.features import Features
from compress.training.teacher import Teacher
from compress.workflows.search.teaching import WORTH_QUANTISING, accelerator, on_native
from tests.helpers import TINY, Residual, classifier, error, needs_native
from tests.weights import lively


def parent_and_images():
    images = torch.randn(16, 3, 4, 4).repeat_interleave(4, 2).repeat_interleave(4, 3)
    parent = lively(classifier(torch.nn.Conv2d(3, 8, 1), Residual(8, 16), Residual(8, 16), width=8), images)
    update_card(parent, preprocess=card_of(compress.create(TINY, size=16)).preprocess)
    return parent, images


def test_features_are_matched_across_sizes_and_past_removed_blocks():
    parent, images = parent_and_images()
    student = compress.swap(parent, "drop", images, calibration=[images], layers="1")
    assert Features(student, parent).layers == ["0", "2.expand.conv"]
    student = compress.swap(student, "resize", images, calibration=[images], scale=0.5)
    features = Features(student, parent)
    assert features.layers == ["2.expand.conv", "5"]
    _, wanted = Teacher(parent, CPU, features.layers, None)(images)

    def missed(inputs):
        with features.watching():
            student(inputs)
        return features.loss(wanted)

    assert 0 < missed(images) < 0.75 * missed(images.roll(1, dims=0))


def test_a_teacher_that_writes_to_its_input_leaves_the_batch_alone():
    parent, images = parent_and_images()
    parent.insert(0, torch.nn.ReLU(inplace=True))
    batch = images.clone(memory_format=torch.channels_last)
    Teacher(parent, CPU, [], None)(batch)
    assert batch.equal(images)


@needs_native
def test_a_teacher_on_native_gives_the_same_outputs_and_features():
    parent, images = parent_and_images()
    plain, fast = (Teacher(parent, CPU, ["2.expand.conv"], accelerate) for accelerate in (None, on_native))
    (wanted, (wanted_map,)), (found, (found_map,)) = plain(images), fast(images)
    assert error(found, wanted) < 1e-4 and error(found_map, wanted_map) < 1e-4
    assert all(fast._compiled.values())


@needs_native
@pytest.mark.parametrize(("damage", "rounded"), [(0.0, True), (1.0, False)])
def test_a_teacher_with_much_to_do_is_in_int8_if_that_is_harmless(damage, rounded):
    parent, images = parent_and_images()
    accelerate = accelerator(WORTH_QUANTISING, images.repeat(3, 1, 1, 1), lambda found, wanted: damage)
    (wanted, _), (found, _) = (Teacher(parent, CPU, [], each)(images) for each in (None, accelerate))
    assert error(found, wanted) < 0.1 and (error(found, wanted) > 1e-4) == rounded
