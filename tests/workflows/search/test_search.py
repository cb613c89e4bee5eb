from itertools import pairwise
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch import nn

import compress
from compress.blocks.layers import ConvUnit
from compress.card import card_of, example_for, update_card
from compress.graph.counts import count
from compress.graph.trace import trace
from compress.measure.corpus import Corpus
from compress.measure.latency import TimingConfig
from compress.store.folder import calibration_of, fingerprint
from compress.store.results import Layer
from compress.tasks import task_of
from compress.training.loop import Trainer
from compress.workflows.search import costs, on_data
from compress.workflows.search.allowance import Allowance, Judgement
from compress.workflows.search.goal import Goal
from compress.workflows.search.journal import Journal
from compress.workflows.search.meter import Cost, Meter
from compress.workflows.search.search import Search
from compress.workflows.search.subject import CorpusSubject
from compress.workflows.search.survey import Survey
from compress.workflows.single import TrainingConfig
from compress.workflows.spec import Variant
from compress.workflows.swap import Swap
from tests.helpers import TINY, Residual, colours, mixed, samples
from tests.weights import lively

QUICK = "--runtime", "torch", "--seconds", 0.1


@pytest.fixture(autouse=True)
def _time_follows_the_macs(monkeypatch):
    """With a fixed part that the forecasts do not know of, so that a first plan falls short."""

    def ms(model):
        return 0.1 + count(model, example_for(model)).macs / 1e5

    def time(meter, model, precision, against=None):
        share = ms(model) / ms(meter.subject.original) * (0.5 if against and against != precision else 1)
        return Cost(share=share, at_most=share, original=ms(meter.subject.original))

    def measure(artefacts, *_):
        return [{"samples_ms": samples(1.0, seed)} for seed, _ in enumerate(artefacts)]

    monkeypatch.setattr(Meter, "time", time)
    monkeypatch.setattr(Meter, "time_draft", time)
    monkeypatch.setattr("compress.measure.timing.session.measure", measure)


@pytest.fixture
def trained(cli):
    """A folder, and data with enough val images."""
    arrays = dict(np.load(colours()))
    np.savez("data.npz", **arrays | {name: np.concatenate([arrays[name]] * 4) for name in ("x_val", "y_val")})
    cli("train", TINY, "--data", "data.npz", "--epochs", 6, "--batch-size", 10, "--lr", 0.01, "--out", "original")
    return "original", "--data", "data.npz", "--trust-code"


def test_forecast_macs_are_those_of_the_built_models():
    images = torch.randn(40, 3, 16, 16)
    model = lively(mixed(), images)
    update_card(model, preprocess=card_of(compress.create(TINY, size=16)).preprocess)
    survey = Survey(model, images, task_of(model).damage)
    forecasts = survey.forecasts(costs.CostModel.fitted(survey.graph, costs.MACS))
    assert {"resize", "drop", "prune"} <= {step.method for each in forecasts for step in each.steps}
    assert all(a.share > b.share and a.damage < b.damage for a, b in pairwise(forecasts))
    for each in forecasts[:: len(forecasts) // 4]:
        built = survey.build(each.steps)
        assert count(built, example_for(built)).macs / count(model, images[:1]).macs == pytest.approx(each.share, 0.05)


def test_a_copy_is_charged_to_the_layer_before_it():
    graph = trace(nn.Sequential(nn.Conv2d(3, 8, 1), nn.Conv2d(8, 8, 1)), torch.zeros(1, 3, 8, 8))
    kernels = {("0",): 1, ("shuffle",): 2, ("1",): 5}
    profile = [Layer(layers=layers, operators="", macs=0, ms=ms) for layers, ms in kernels.items()]
    model = costs.CostModel.fitted(graph, costs.NATIVE["int8"], profile)
    assert model.layer_shares(np.zeros((len(costs.ROWS), 2))) == pytest.approx([3 / 8, 5 / 8])


def judged(loss, error, divergence):
    """Two jackknife blocks at ±error give that standard error against a flat original."""
    return Judgement(score=90 - loss, jackknife=[error, -error], divergence=divergence)


def test_a_small_val_split_is_outweighed_by_the_divergence_and_a_large_one_is_not():
    allowance = Allowance(judged(0, 0, 0), 1, seen=[judged(8, 2, 0.4)])
    assert not allowance.admits(judged(0, 1.5, 0.25)) and allowance.admits(judged(0, 0.2, 0.25))
    assert allowance.admits(judged(1.2, 0.8, 0.02)) and not allowance.admits(judged(1.5, 0.1, 0.05))
    assert allowance.admits(judged(1, 0, 0.9)) and not allowance.admits(judged(1.01, 0, 0))


def test_a_budget_of_points_is_decided_without_the_test_split(cli, trained, monkeypatch):
    measured, decode, state = on_data._measured, Corpus.task, {"decided": False}

    def guarded(corpus, model, split=None):
        assert state["decided"] or split in ("train", "val")
        return decode(corpus, model, split)

    monkeypatch.setattr(Corpus, "task", guarded)
    monkeypatch.setattr(on_data, "_measured", lambda *given: state.update(decided=True) or measured(*given))
    options = "--runtime", "onnxruntime", "--epochs", 3, "--batch-size", 10, "--out", "best"
    found = cli("search", *trained, "--max-loss", 10, *options)
    assert found["macs"] < 0.7 * found["before"]["macs"] and found["precision"] == "int8"
    timed = next(each for each in found["latency"] if each["precision"] == "int8")
    assert found["goal_met"] is (found["before"]["top1"] - timed["score"] <= 10)
    assert "native" not in found["overall_gain"]["runtimes"] and f"{timed['score']:.1f}" in found["answer"]
    card = card_of(compress.load("best", trust_code=True))
    assert (card.precision, card.runtime) == ("int8", "onnxruntime")
    assert calibration_of("best").shape[2:] == card.preprocess.size
    assert Path("best/frontier.pdf").exists() and not Path("best.search").exists()


def test_an_interrupted_search_continues_to_the_same_model(cli, trained, monkeypatch):
    command, steps, epochs = ("search", *trained, "--speedup", 1.5, "--epochs", 2, *QUICK), Trainer.steps, []
    unbroken = cli(*command, "--out", "unbroken")
    assert (0.1 + unbroken["before"]["macs"] / 1e5) / (0.1 + unbroken["macs"] / 1e5) >= 1.5
    assert unbroken["goal_met"] is False  # measured afresh, every artefact takes 1 ms

    def interrupted(trainer, epoch, title):
        epochs.append(epoch)
        if epochs == [0, 1]:
            raise compress.UserError("stopped")
        return steps(trainer, epoch, title)

    monkeypatch.setattr(Trainer, "steps", interrupted)
    assert "stopped" in cli.error(*command, "--out", "broken")
    monkeypatch.setattr(Survey, "forecasts", lambda *_: pytest.fail("it judged the changes again"))
    cli(*command, "--out", "broken")
    assert epochs == [0, 1, 1]
    assert len({fingerprint(compress.load(name, trust_code=True)) for name in ("broken", "unbroken")}) == 1


def test_a_search_meets_its_macs_and_its_plan_replays(cli):
    found = cli("search", TINY, "--data", colours(), "--max-macs", 0.6, "--epochs", 2, *QUICK, "--out", "best")
    assert 0.4 < found["macs"] / found["before"]["macs"] <= 0.6 and found["goal_met"]
    assert cli("swap", "--plan", "best/plan.json", "--model", TINY, "--size", 16, "--dry-run")["macs"] == found["macs"]


def test_what_cannot_be_searched_is_refused_before_training(cli, trained, monkeypatch):
    monkeypatch.setattr(Trainer, "fit", lambda *_: pytest.fail("it trained"))
    untrained = "search", "mobilenet-v2", "--data", colours()
    assert "best reachable is" in cli.error("search", TINY, "--data", colours(), "--max-macs", 0.001)
    assert "exactly one" in cli.error(*untrained)
    assert "cannot be negative" in cli.error(*untrained, "--max-loss", -1)
    assert "is not trained" in cli.error(*untrained, "--max-loss", 1)
    assert "too small" in cli.error("search", "original", "--trust-code", "--data", colours(), "--max-loss", 1)
    assert not Path("runs").exists()


class TwoMaps(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(ConvUnit(1, 16, 3, act="relu"), Residual(16, 32), Residual(16, 32))
        self.masks, self.depth = nn.Conv2d(16, 2, 1), nn.Conv2d(16, 1, 1)

    def train(self, mode=True):
        """As in much detector code, it returns nothing."""
        super().train(mode)

    def forward(self, x):
        x = self.body(x)
        return {"masks": self.masks(x), "depth": self.depth(x)}


def own_search(**options):
    images = torch.randn(40, 1, 8, 8)
    lively(nn.Sequential(model := TwoMaps()), images)
    model.eval()
    return model, images, compress.search(model, images[:1], calibration=[images], runtime="torch", **options)


def test_the_library_keeps_the_users_score_with_the_users_loop():
    tuned = []

    def by_size(model):
        return sum(weight.numel() for weight in model.parameters()) / 100

    model, _, found = own_search(max_loss=16, evaluate=by_size, finetune=tuned.append)
    assert by_size(model) - 16 <= by_size(found.model) == found.score < by_size(model)
    assert len(tuned) == sum(bool(each.plan.steps) for each in (found, *found.passed)) and not card_of(model).edits


def test_the_library_falls_back_to_the_original():
    model, images, found = own_search(max_loss=0, epochs=1)
    assert found.model is not model and found.model(images)["masks"].equal(model(images)["masks"])
    assert found.score == 100 > max(each.score for each in found.passed)
    found.save("found")
    assert compress.load("found/passed/plan-1", base=TwoMaps())(images)["depth"].shape == (40, 1, 8, 8)


@pytest.mark.parametrize(("harmless_from", "tried"), [(96, [96, 64]), (128, [96])])
def test_a_detector_is_trained_at_smaller_sizes_until_one_harms_it(monkeypatch, harmless_from, tried):
    """Its score here depends on its size alone, and nothing else can be changed."""
    corpus, taught = Corpus("synthetic"), []
    model = compress.create("tcpd-compressed", len(corpus.dataset.classes), 128).eval()
    update_card(model, trained="all", class_names=tuple(corpus.dataset.classes))

    def score(subject, model, forward):
        return 80 - 5 * (card_of(model).preprocess.size[0] < harmless_from), []

    def trainer(model, task, recipe, teacher, **_):
        taught.append((task.pixels.preprocess.size[0], teacher))
        return Mock()

    monkeypatch.setattr(CorpusSubject, "score", score)
    monkeypatch.setattr(Survey, "forecasts", lambda *_: [])
    monkeypatch.setattr("compress.workflows.search.subject.Trainer", trainer)
    corpus.dataset.splits = {name: samples[:8] for name, samples in corpus.dataset.splits.items()}
    subject = CorpusSubject(model, corpus, TrainingConfig(changes={"epochs": 1}))
    search = Search(subject, Goal(max_loss=2), Meter(subject, "torch", 1, Path()), Journal(Path("journal"), model))
    assert card_of(search.model_of(search.run())).preprocess.size == (harmless_from, harmless_from)
    assert taught == [(side, None) for side in tried]


@pytest.mark.parametrize(
    ("goal", "changes", "most"),
    [({"max_loss": 9}, {}, 90), ({"max_loss": 9}, {"epochs": 4}, 4), ({"max_macs": 0.9}, {}, 30)],
)
def test_a_detector_may_train_longer_for_a_budget_of_points(monkeypatch, goal, changes, most):
    def stop(search):
        raise InterruptedError(search.subject.epochs)

    monkeypatch.setattr(Search, "run", stop)
    monkeypatch.setattr(on_data, "check_reach", Mock())
    corpus = Corpus("synthetic")
    model = compress.create("tcpd-compressed", len(corpus.dataset.classes), 128)
    update_card(model, trained="all", class_names=tuple(corpus.dataset.classes))
    bench = TimingConfig(runtimes=("torch",))
    with pytest.raises(InterruptedError, match=f"^{most}$"):
        on_data.search_on_data(model, corpus, Goal(**goal), TrainingConfig(changes=changes), bench, lambda: Path("out"))


def test_a_resized_detector_learns_from_its_own_frames_and_no_teacher():
    corpus = Corpus("synthetic")
    corpus.dataset.splits = {name: samples[:8] for name, samples in corpus.dataset.splits.items()}
    model = compress.create("tcpd-compressed", len(corpus.dataset.classes), 128)
    update_card(model, trained="all", class_names=tuple(corpus.dataset.classes))
    compress.save(model, "original")
    swap, config = (
        Swap(model, Variant(method="resize+prune", scale=0.5, macs=0.7), corpus),
        TrainingConfig(changes={"epochs": 1}),
    )
    trained = swap.train(config, Path("small"))
    assert card_of(trained.model).preprocess.size == (64, 64) and trained.training.facts()["distilled"] is False
    with pytest.raises(compress.UserError, match="labels alone"):
        swap.train(config.model_copy(update={"teacher": "original"}), Path("taught"))
