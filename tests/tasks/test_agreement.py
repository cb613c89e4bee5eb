import pytest
import torch

from compress.errors import UserError
from compress.tasks.agreement import Agreement, points


def agreement(found, wanted):
    return points(Agreement(wanted).sums(found, wanted))


def decoded_head():
    """Boxes in pixels, and scores that are low but for three objects in each image."""
    boxes, scores = torch.rand(8, 4, 2000) * 640, torch.rand(8, 3, 2000) * 0.01
    scores[:, 0, :3] = 0.9
    return torch.cat([boxes, scores], dim=1)


def test_the_original_scores_100_and_its_mean_scores_0():
    logits = torch.randn(16, 10)
    assert agreement({"a": [logits]}, {"a": [logits]}) == 100
    assert agreement(logits.mean().expand(16, 10), logits) == pytest.approx(0, abs=1e-3)
    assert agreement(logits * torch.nan, logits) == 0


def test_one_value_for_each_image_gives_r_squared():
    wanted = torch.randn(50, 1) * 7
    found = wanted + torch.randn(50, 1)
    r_squared = 1 - (found - wanted).square().sum() / (wanted - wanted.mean()).square().sum()
    assert agreement(found, wanted) == pytest.approx(100 * r_squared.item(), abs=1e-3)


@pytest.mark.parametrize("arrange", [lambda x: x, lambda x: x.mT])
def test_boxes_in_pixels_do_not_hide_scores(arrange):
    wanted = decoded_head()
    moved, blind = wanted.clone(), wanted.clone()
    moved[:, :4] += 1
    blind[:, 4, :3] = 0
    assert agreement(arrange(moved), arrange(wanted)) > 99.9
    assert agreement(arrange(blind), arrange(wanted)) < 5


def test_background_hides_neither_a_missed_object_nor_an_invented_one():
    wanted = torch.randn(4, 2, 64, 64) - 8
    wanted[:, 0, 10, 10] = 2
    missed, invented = wanted.clone(), wanted.clone()
    missed[:, 0, 10, 10], invented[:, 1, 30, 30] = -8, 2
    assert agreement(missed, wanted) < 50
    assert agreement(invented, wanted) < 50
    assert agreement(wanted + 0.05 * torch.randn_like(wanted), wanted) > 99.5


def test_other_outputs_are_refused():
    with pytest.raises(UserError, match="same outputs"):
        agreement(torch.zeros(2, 3), torch.zeros(2, 4))
