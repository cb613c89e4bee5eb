"""Running one program many times, each in a process of its own, while paying for its imports once.

On Linux, a server imports the libraries and does nothing else, and each run is a fork of it. multiprocessing has such a
server, but only one for the whole program, and its children run the user's main script again.
Only the standard library is needed here, so a pack ships it.
"""

import atexit
import contextlib
import ctypes
import gc
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import NamedTuple, NoReturn

FORKS = sys.platform == "linux"  # macOS's own libraries do not survive a fork
PR_SET_PDEATHSIG = 1  # from Linux's prctl.h


class Outcome(NamedTuple):
    status: int  # negative for a signal
    last_line: str  # of its standard error


def start_module(
    module: str, arguments: Iterable[object], environment: Mapping[str, str], **streams: object
) -> subprocess.Popen[str]:
    """`python -m module`, with this very copy of the package."""
    paths = filter(None, (str(Path(__file__).absolute().parents[1]), os.environ.get("PYTHONPATH")))
    variables = {**os.environ, **environment, "PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, "-P", "-m", module, *map(str, arguments)]
    return subprocess.Popen(command, env=variables, text=True, **streams)  # type: ignore[call-overload]


class Launcher:
    """For `python -m module`, one run at a time. The server ends on `close`, or once it has been idle for long, and
    the next run starts another. `imports` may grow between runs."""

    def __init__(
        self, module: str, imports: Iterable[str], environment: Mapping[str, str], idle_seconds: float = 60.0
    ) -> None:
        self.module, self.imports, self.environment = module, list(imports), environment
        self.idle_seconds = idle_seconds
        self._server: subprocess.Popen[str] | None = None
        self._turn, self._timer = threading.RLock(), threading.Timer(0, self.close)

    def _spawned(self, arguments: Sequence[str], log: Path) -> int:
        with (
            log.open("w") as file,
            start_module(self.module, arguments, self.environment, stdout=subprocess.DEVNULL, stderr=file) as run,
        ):
            try:
                return run.wait()
            finally:
                run.kill()  # if the wait was interrupted

    def _forked(self, arguments: Sequence[str], log: Path) -> int:
        # Ctrl-C at a prompt ends an idle server. To a fork of this program, its parent's server seems ended too.
        if self._server and self._server.poll() is not None:
            self.close()
        if self._server is None:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            self._server = start_module(__name__, [self.module], self.environment, **pipes)
            atexit.register(self.close)
        server, answer = self._server, ""
        assert server.stdin and server.stdout
        try:
            with contextlib.suppress(BrokenPipeError):
                print(json.dumps([self.imports, arguments, str(log), str(Path.cwd())]), file=server.stdin, flush=True)
                answer = server.stdout.readline()
        finally:
            if not answer:  # it has died, or the wait was interrupted, and its late answer would pass for the next
                self.close()
        return int(answer) if answer else server.returncode or 1

    def _close_when_idle(self) -> None:
        self._timer = threading.Timer(self.idle_seconds, self.close)
        self._timer.daemon = True
        self._timer.start()

    def run(self, *arguments: object) -> Outcome:
        words = list(map(str, arguments))
        with self._turn, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            (log := Path(folder, "log")).touch()
            if FORKS:
                self._timer.cancel()
                status = self._forked(words, log)
                self._close_when_idle()
            else:
                status = self._spawned(words, log)
            return Outcome(status, log.read_text(errors="replace").strip().rpartition("\n")[2])

    def close(self) -> None:
        with self._turn:
            self._timer.cancel()
            atexit.unregister(self.close)
            server, self._server = self._server, None
            if server:
                with contextlib.suppress(BrokenPipeError), server:
                    server.kill()


def _end_with_parent() -> None:
    """Have Linux kill this process once the thread that started it is gone."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def _run_as_main(module: str, arguments: list[str], log: str, folder: str) -> NoReturn:
    """In a fork. It leaves without the interpreter's clean-up, which takes longer than many a run."""
    status = 1
    try:
        _end_with_parent()
        os.dup2(os.open(log, os.O_WRONLY), 2)
        os.chdir(folder)
        sys.argv[1:] = arguments
        runpy.run_module(module, run_name="__main__", alter_sys=True)
        status = 0
    except SystemExit as stop:
        if status := int(bool(stop.code)):
            print(stop.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os._exit(status)


def _import_for_all(names: Iterable[str]) -> None:
    gc.disable()
    for name in names:
        with contextlib.suppress(Exception):  # the run that needs it will fail in the same way, and say so
            import_module(name)
    gc.freeze()  # a collection would write to every object, and so copy its page
    gc.enable()


def _serve(module: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # so that nothing that a library prints is taken for an answer
    for request in sys.stdin:
        imports, *run = json.loads(request)
        _import_for_all(imports)
        if not (child := os.fork()):
            answers.close()
            _run_as_main(module, *run)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), file=answers, flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1])
