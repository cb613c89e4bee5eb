import getpass
import json
import socket
from types import SimpleNamespace

import numpy as np
import pytest

from compress import machine
from compress.measure.timing import session
from compress.measure.timing.loop import BURSTS, interleave
from compress.measure.timing.session import noise_warning
from compress.runtimes.artefact import Artefact
from tests.helpers import samples

BURST = BURSTS[-1]


def test_calls_are_warmed_up_and_take_turns_in_changing_order():
    now, order = [0.0], []

    def call(name, seconds):
        now[0] += seconds if name in order else 9  # the first call is slow
        order.append(name)

    found = interleave([lambda: call("a", 0.01), lambda: call("b", 0.02), lambda: call("c", 0.03)], 99, lambda: now[0])
    assert [set(own) for own in found] == [{10}, {20}, {30}] and len({len(own) for own in found}) == 1
    turns = order[::-1][: len(found[0]) // BURST * 3 * (BURST + 1) : BURST + 1]
    assert len({tuple(turns[start : start + 3]) for start in range(0, len(turns), 3)}) > 1


@pytest.mark.parametrize(("seconds", "count"), [(0, 4), (17, 9), (25, 15)])
def test_slow_calls_get_shorter_bursts(seconds, count):
    now = [0]

    def call():
        now[0] += 1

    assert [len(own) for own in interleave([call, call], seconds, lambda: now[0])] == [count] * 2


def test_only_a_noisy_machine_gets_advice():
    assert noise_warning([samples(1), samples(2, 1)]) is None
    assert "Close other programs" in noise_warning([samples(1, noise=0.3), samples(2, 1, noise=0.3)])


def test_the_description_names_no_one():
    description = machine.describe("my board")
    words = set(json.dumps(description).replace('"', " ").split())
    assert description["label"] == "my board" and description["cpu"] and "numpy" in description["libraries"]
    assert not words & {getpass.getuser(), socket.gethostname()} and not any(word.startswith("/") for word in words)


def measured(monkeypatch, noise=0.0, drift=0.0, seconds=1000.0, broken=()):
    """With made-up processes of one second each, which time an artefact named "a" at 1 ms and any other at 2."""
    now, random = [0.0], np.random.default_rng(0)

    def worker(launcher, job):
        now[0] += 1
        if any(artefact.path in broken for artefact in job["artefacts"]):
            raise session.WorkerFailed("it crashed")
        shared = np.exp(random.normal(0, drift))
        times = [1 if artefact.path == "a" else 2 for artefact in job["artefacts"]]
        return [{"samples_ms": [ms * shared * np.exp(random.normal(0, noise))]} for ms in times]

    monkeypatch.setattr(session, "PROCESSES", range(6, 31))
    monkeypatch.setattr(session, "_worker", worker)
    monkeypatch.setattr(session, "time", SimpleNamespace(monotonic=lambda: now[0]))
    return session.measure([Artefact("", name, (), 1) for name in "bac"], seconds)


@pytest.mark.parametrize(
    ("conditions", "processes"),
    [
        ({}, [6]),
        ({"drift": 0.5}, [6]),  # it falls on all alike, so the ratios are precise
        ({"noise": 0.011}, range(7, 30)),
        ({"noise": 0.2}, [30]),
        ({"noise": 0.2, "seconds": 9.5}, [10]),
        ({"noise": 0.2, "seconds": 0.1}, [6]),
    ],
)
def test_timing_stops_when_the_ratios_are_precise_or_time_is_up(monkeypatch, conditions, processes):
    assert len(measured(monkeypatch, **conditions)[0]["samples_ms"]) in processes


def test_an_artefact_that_crashes_its_process_is_skipped_and_the_others_are_timed(monkeypatch):
    b, a, c = measured(monkeypatch, broken="b")
    assert b == {"samples_ms": [], "skipped": "it crashed"}
    assert a == {"samples_ms": [[1]] * 6} and c == {"samples_ms": [[2]] * 6}
    assert noise_warning([each["samples_ms"] for each in (b, a, c)]) is None
    with pytest.raises(session.WorkerFailed):
        measured(monkeypatch, broken="abc")
