import contextlib
import multiprocessing
import os
import signal
import subprocess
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
# In a process of its own: a test runner has threads that may take the signal in place of the one that waits.
INTERRUPTED = """
import os, signal, sys
from compress import launcher
signal.signal(signal.SIGINT, signal.default_int_handler)
launcher.FORKS = sys.argv[1] == "True"
program = launcher.Launcher("program", ["noisy"], {"WORD": "a"})
interrupt = f"open('pid', 'w').write(str(os.getpid())); os.kill({os.getpid()}, {signal.SIGINT.value})"
try:
    program.run(f"import time; time.sleep(0.2); {interrupt}; time.sleep(40)")
except KeyboardInterrupt:
    print(program.run("pass").status, flush=True)
    sys.stdin.read()
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc, or a server")
with_a_server = pytest.mark.parametrize("program", [True], indirect=True)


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


def ends(process):
    deadline = time.monotonic() + 20
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        while "zombie" not in Path(f"/proc/{process}/status").read_text():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
    return True


def server_of(program):
    return int(program.run("sys.exit(str(os.getppid()))").last_line)


@on_linux
@with_a_server
def test_a_server_that_died_or_idled_is_replaced(program):
    assert program.run("os.kill(os.getppid(), 9)").status == -signal.SIGKILL
    os.kill(server := server_of(program), signal.SIGTERM)
    assert ends(server) and program.run("pass").status == 0
    program.idle_seconds = 0.01
    assert ends(server_of(program)) and program.run("pass").status == 0


@on_linux
@with_a_server
@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_fork_of_the_program_has_a_server_of_its_own(program):
    server = server_of(program)
    fork = multiprocessing.get_context("fork").Process(target=lambda: Path("own").write_text(str(server_of(program))))
    fork.start()
    fork.join()
    assert int(Path("own").read_text()) != server == server_of(program)


@on_linux
def test_an_interrupted_run_is_ended(program):
    command = [sys.executable, "-c", INTERRUPTED, str(launcher.FORKS)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as caller:
        status_of_next_run = caller.stdout.readline()
        assert ends(int(Path("pid").read_text())) and status_of_next_run == "0\n"
