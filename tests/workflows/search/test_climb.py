import pytest

from compress.tasks.classify import Classify
from compress.tasks.detect import Detect
from compress.workflows.search.allowance import Allowance, Judgement
from compress.workflows.search.climb import TRAINED_PLANS, Climb
from compress.workflows.search.meter import Cost
from compress.workflows.search.solver import Forecast
from compress.workflows.search.trial import Trial, end_of_round

ENDS = {2: 1.0, 10: 0.75, 30: 0.675}  # with the share of the first round's divergence that is left
GAINS = 0.75, 0.9


def climbed(max_loss, loss_per_divergence=10.0, timed=lambda share: share):
    """Made-up plans with exact scores. Returns the climb, and the epochs that each plan had."""
    plans = [Forecast(steps=[], share=0.95**number, damage=0.01 * 1.1**number) for number in range(1, 60)]
    climb = Climb(plans, Allowance(Judgement(score=90, jackknife=[], divergence=0), max_loss), list(ENDS), GAINS)
    while plan := climb.next_plan():
        cost = Cost(share=timed(plan.share), at_most=1, original=1)
        for epochs, left in ENDS.items():
            divergence = left * plan.damage**0.75 / 2
            judgement = Judgement(score=90 - loss_per_divergence * divergence, jackknife=[], divergence=divergence)
            trial = Trial(steps=[], epochs=epochs, precision="fp32", judgement=judgement, cost=cost)
            if not climb.needs_more(trial):
                break
        climb.finish(plan, trial)
    return climb, [each.epochs for each in climb.finished]


@pytest.mark.parametrize("max_loss", [0.5, 1, 4])
def test_it_ends_close_below_the_budget_without_the_longest_round(max_loss):
    climb, epochs = climbed(max_loss)
    assert 0.75 * max_loss < 90 - climb.best.judgement.score <= max_loss
    assert epochs[0] == 2 and sum(epochs) < 30


def test_hopeless_plans_are_given_up_after_their_first_round():
    climb, epochs = climbed(0.01)
    assert climb.best is None and set(epochs) == {2} and len(epochs) <= TRAINED_PLANS


def test_it_stops_when_a_cheaper_plan_turns_out_no_faster():
    climb, epochs = climbed(4, timed=lambda share: 0.5)
    assert epochs == [2, 2] and climb.best is climb.finished[0]


@pytest.mark.parametrize(("error", "first", "goes_on"), [(3, 0.2, True), (3, 0.12, False), (0.5, 0.2, False)])
def test_a_plan_that_val_cannot_vouch_for_trains_on_while_it_learns_fast(error, first, goes_on):
    climb = Climb([], Allowance(Judgement(score=90, jackknife=[0, 0], divergence=0), 1.5), list(ENDS), GAINS)
    climb.allowance.seen.append(Judgement(score=80, jackknife=[error, -error], divergence=0.5))
    for epochs, score, divergence in (2, 85, first), (10, 90, 0.1):
        judgement = Judgement(score=score, jackknife=[error, -error], divergence=divergence)
        cost = Cost(share=0.5, at_most=0.5, original=1)
        more = climb.needs_more(Trial(steps=[], epochs=epochs, precision="fp32", judgement=judgement, cost=cost))
    assert climb.allowance.admits(judgement) and more is goes_on


@pytest.mark.parametrize(("divergences", "end"), [([0.2], 30), ([0.2, 0.1], 30), ([0.2, 0.15], 20), ([0, 0], 30)])
def test_a_model_that_learns_slowly_gets_half_of_the_last_round(divergences, end):
    assert end_of_round(30, 10, divergences) == end


@pytest.mark.parametrize(("earlier_score", "admitted"), [(97.5, True), (94.6, False)])
def test_a_small_divergence_vouches_for_a_model_only_until_scores_refute_it(earlier_score, admitted):
    def judged(score, divergence, error=1.2):
        return Judgement(score=score, jackknife=[error, -error], divergence=divergence)

    seen = [judged(34, 0.64), judged(earlier_score, 0.014), judged(96, 0.01)]
    assert Allowance(judged(98, 0, error=0), 1, seen).admits(seen[-1]) is admitted


@pytest.mark.parametrize(("task", "admitted"), [(Classify, True), (Detect, False)])
def test_a_detector_is_expected_to_lose_more_at_a_small_divergence(task, admitted):
    def judged(score, divergence, error):
        return Judgement(score=score, jackknife=[error, -error], divergence=divergence)

    seen = [judged(62, 0.42, error=2.5), judged(73, 0.135, error=1.8)]
    assert Allowance(judged(73.4, 0, error=0), 1.5, seen, task.loss_growth).admits(seen[-1]) is admitted


def test_plans_are_aimed_at_the_last_round_where_it_will_be_run_anyway():
    def next_damage(last_gain, error):
        climb = Climb(
            [], Allowance(Judgement(score=90, jackknife=[0, 0], divergence=0), 1), list(ENDS), (0.5, last_gain)
        )
        judgement = Judgement(score=70, jackknife=[error, -error], divergence=0.5)
        cost = Cost(share=0.5, at_most=0.5, original=1)
        trial = Trial(steps=[], epochs=2, precision="fp32", judgement=judgement, cost=cost)
        assert not climb.needs_more(trial)
        climb.finish(Forecast(steps=[], share=0.5, damage=0.36), trial)
        return climb.damage

    assert next_damage(0.7, error=3) > next_damage(0.9, error=3)
    assert next_damage(0.7, error=0.5) == next_damage(0.9, error=0.5)
