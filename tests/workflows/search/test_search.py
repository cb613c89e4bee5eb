import itertools
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import compress
from compress.card import example_for
from compress.graph.trace import trace
from compress.measure.latency import Bench
from compress.methods.plan import Plan, Step, apply_plan
from compress.store.results import Timing
from compress.training.loop import Trainer
from compress.workflows.search import costs
from compress.workflows.search.costs import Candidates
from compress.workflows.search.segment import Segment
from compress.workflows.search.solver import least_damage
from tests.helpers import TINY, colours, samples


def test_the_solver_equals_brute_force():
    options = [[Step(layer=layer, method=method) for method in ("ghost", "ghost-pe", "micro")] for layer in "wxyz"]
    savings, damage = (
        dict(zip(itertools.chain(*options), values, strict=True)) for values in np.random.default_rng(0).random((2, 12))
    )
    plans = [list(filter(None, choice)) for choice in itertools.product(*([None, *own] for own in options))]
    best = min(
        (plan for plan in plans if sum(map(savings.get, plan)) >= 2), key=lambda plan: sum(map(damage.get, plan))
    )
    assert set(least_damage(savings, damage, 2)) == set(best)


def test_a_segment_holds_all_that_a_step_changes():
    model = compress.create(TINY, size=16)
    x, saved = example_for(model), Candidates(model).macs_saved()
    assert {step.method for step in saved} == {"ghost", "ghost-pe", "ghost-pc", "micro", "l1"}
    for step, macs in saved.items():
        assert compress.count(model, x).macs - compress.count(apply_plan(model, Plan(steps=[step]), x), x).macs == macs


@pytest.mark.parametrize("name", ["tcpd-compressed", "timm:tf_mobilenetv3_small_100"])
def test_segments_run_and_equal_shapes_share_a_signature(name):
    model = compress.create(name, 2, 64)
    graph = trace(model, example_for(model))
    segments = [Segment(graph, layer) for layer in Candidates(model).steps]
    assert all(torch.isfinite(segment(segment.example)).all() for segment in segments)
    assert 5 < len({segment.signature for segment in segments}) < len(segments)


def test_timings_are_remembered(monkeypatch):
    model, bench = compress.create(TINY, size=24), Bench(runtimes=("torch",))
    monkeypatch.setattr(costs, "interleave", lambda calls, _: [[2.0]] + [[1.5]] * (len(calls) - 1))
    first = Candidates(model).ms_saved(bench)
    monkeypatch.setattr(costs, "interleave", lambda *_: pytest.fail("it timed again"))
    assert Candidates(model).ms_saved(bench) == first and set(first.values()) == {0.5}


def test_timings_are_forgotten_when_the_code_changes(monkeypatch):
    model, bench = compress.create(TINY, size=20), Bench(runtimes=("torch",))
    for ms in (1.5, 1.0):
        monkeypatch.setattr(costs, "_source_digest", partial(str, ms))
        monkeypatch.setattr(costs, "interleave", lambda calls, _, ms=ms: [[2.0]] + [[ms]] * (len(calls) - 1))
        assert set(Candidates(model).ms_saved(bench).values()) == {2 - ms}


@pytest.mark.parametrize(("slowdown", "met"), [(1, True), (2, False)])
def test_a_speed_up_is_reached_and_then_judged_afresh(cli, monkeypatch, slowdown, met):
    """Time follows the MACs, but layers promise twice what they give, so the first plan falls short."""
    tried = []

    def promised(self, _):
        return {step: 2 * macs / 1e5 for step, macs in self.macs_saved().items()}

    def timed(models, bench, corpus, brief=False):
        ms = [compress.count(model, example_for(model)).macs / 1e5 for model in models.values()]
        tried.append(ms[0] / ms[1])
        ms[1] *= 1 if brief else slowdown
        slots = (bench.slot(name, "onnxruntime", "fp32") for name in models)
        return [Timing(**slot, samples_ms=samples(own)) for slot, own in zip(slots, ms, strict=True)]

    monkeypatch.setattr(Candidates, "ms_saved", promised)
    monkeypatch.setattr("compress.workflows.search.search.time_models", timed)
    monkeypatch.setattr("compress.workflows.single.time_models", timed)
    found = cli("search", TINY, "--data", colours(), "--speedup", 1.5, "--epochs", 1, "--runtime", "onnxruntime")
    assert tried[1] < 1.5 <= found["before"]["macs"] / found["macs"] < tried[0]
    assert found["goal_met"] is met and found["gains"]["fp32"]["method"]["value"] == pytest.approx(tried[-1] / slowdown)


def test_a_search_meets_its_budget_and_its_plan_replays(cli):
    found = cli(
        "search",
        TINY,
        "--data",
        colours(),
        "--max-macs",
        0.6,
        "--epochs",
        2,
        "--runtime",
        "onnxruntime",
        "--seconds",
        0.1,
        "--out",
        "best",
    )
    assert 0.45 < found["macs"] / found["before"]["macs"] <= 0.6 and Path("best/frontier.png").exists()
    assert cli("swap", "--plan", "best/plan.json", "--model", TINY, "--size", 16, "--dry-run")["macs"] == found["macs"]


def test_an_unreachable_goal_is_refused_before_training(cli, monkeypatch):
    monkeypatch.setattr(Trainer, "fit", lambda *_: pytest.fail("it trained"))
    assert "best reachable is" in cli.error("search", TINY, "--data", colours(), "--max-macs", 0.01)
    assert "exactly one" in cli.error("search", TINY, "--data", colours())
    assert not Path("runs").exists()
