import contextlib
import os
import signal
import sys
import time
from pathlib import Path

import pytest

from compress import launcher
from compress.launcher import Launcher

LIBRARY = """
import os
print("0")
open("imported", "a").write("x")
calls = []
"""
PROGRAM = """
import os, sys, noisy
noisy.calls.append(1)
print("0")
open("ran", "a").write(f"{len(noisy.calls)}{os.environ['WORD']} ")
exec(sys.argv[1])
"""


@pytest.fixture(params=[True, False] if sys.platform == "linux" else [False], ids=lambda forks: f"forks={forks}")
def program(request, tmp_path, monkeypatch):
    Path("noisy.py").write_text(LIBRARY)
    Path("program.py").write_text(PROGRAM)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(launcher, "FORKS", request.param)
    with contextlib.closing(Launcher("program", ["noisy", "absent"], {"WORD": "a"})) as own:
        yield own


def test_runs_share_their_imports_and_nothing_else(program):
    assert [program.run("pass").status for _ in range(3)] == [0] * 3
    assert Path("ran").read_text() == "1a " * 3
    assert Path("imported").read_text() == ("x" if launcher.FORKS else "xxx")


def test_a_failure_is_told_and_the_next_run_is_sound(program):
    assert program.run("1 / 0") == (1, "ZeroDivisionError: division by zero")
    assert program.run("sys.exit('no luck')") == (1, "no luck")
    assert program.run("os.kill(os.getpid(), 15)").status
    assert program.run("sys.exit()") == (0, "")


@pytest.mark.skipif(sys.platform != "linux", reason="there is a server only on Linux")
@pytest.mark.parametrize("program", [True], indirect=True)
def test_a_server_that_died_or_idled_is_replaced(program):
    assert program.run("os.kill(os.getppid(), 9)").status == -signal.SIGKILL
    program.idle_seconds = 0.01
    server, deadline = int(program.run("sys.exit(str(os.getppid()))").last_line), time.monotonic() + 60
    with pytest.raises(ProcessLookupError):
        while time.monotonic() < deadline:
            os.kill(server, 0)
            time.sleep(0.01)
    assert program.run("pass").status == 0
