import subprocess
import sys
import time

from compress import console
from compress.commands.choices import CHOICES
from compress.deploy.export import FORMATS
from compress.methods import METHODS
from compress.tasks import TASKS
from compress.training.device import DEVICES
from tests.helpers import ROOT, needs_native

MISTAKES = """
import sys
from compress.commands import main
for line in sys.argv[1:]:
    try:
        main(line.split())
    except SystemExit as stop:
        print(stop.code)
assert "torch" not in sys.modules
"""


def test_a_mistyped_option_is_refused_before_torch_is_imported():
    lines = ["swap --method l1+gost", "run --methods l1,mikro", "bench m --runtime native,onxruntime"]
    lines += ["export m --format pyton", "train m --data d --device cpuu", "inspect m --size 22y", "predict m i --nope"]
    said = subprocess.check_output([sys.executable, "-c", MISTAKES, *lines], text=True, cwd=ROOT).splitlines()
    assert [line.count("Did you mean") for line in said] == [1] * 5 + [0] * 2 and said[-1] == "2"


@needs_native
def test_the_choices_are_those_of_their_owners():
    from compress.runtimes.native.targets import TARGETS

    recipes = {name for task in TASKS.values() for name in task.recipes}
    for option, names in {"target": TARGETS, "format": FORMATS, "device": DEVICES, "recipe": recipes}.items():
        assert set(CHOICES[option]) == set(names)
    assert set(CHOICES["method"]) >= set(METHODS)


def test_silent_work_is_told_of_without_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(console, "PATIENCE", 0.02)
    said, deadline = "", time.monotonic() + 60
    with console.heartbeat(), console.hushed():
        for step in console.progress(range(3), "Timing"):
            while step == 1 and "Timing: 1 of 3" not in said and time.monotonic() < deadline:
                time.sleep(0.01)
                said += capsys.readouterr().err
    assert "Timing: 1 of 3" in said
