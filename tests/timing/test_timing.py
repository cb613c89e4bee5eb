import getpass
import json
import socket

from compress.timing import machine
from compress.timing.loop import BURST, interleave
from compress.timing.session import noise_warning
from tests.helpers import samples


def test_calls_are_warmed_up_and_take_turns_in_changing_order():
    now, order = [0.0], []

    def call(name, seconds):
        now[0] += seconds if name in order else 9  # the first call is slow
        order.append(name)

    found = interleave([lambda: call("a", 0.01), lambda: call("b", 0.02), lambda: call("c", 0.03)], 99, lambda: now[0])
    assert [set(own) for own in found] == [{10}, {20}, {30}] and len({len(own) for own in found}) == 1
    turns = order[::-1][: len(found[0]) // BURST * 3 * (BURST + 1) : BURST + 1]
    assert len({tuple(turns[start : start + 3]) for start in range(0, len(turns), 3)}) > 1


def test_only_a_noisy_machine_gets_advice():
    assert noise_warning([samples(1), samples(2, 1)]) is None
    assert "Close other programs" in noise_warning([samples(1, noise=0.3), samples(2, 1, noise=0.3)])


def test_the_description_names_no_one():
    description = machine.describe("my board")
    words = set(json.dumps(description).replace('"', " ").split())
    assert description["label"] == "my board" and description["cpu"] and "numpy" in description["libraries"]
    assert not words & {getpass.getuser(), socket.gethostname()} and not any(word.startswith("/") for word in words)
