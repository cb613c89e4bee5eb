import json
import os
import tempfile

import pytest
import torch

from compress.commands import main
from compress.measure.timing import session
from compress.runtimes import RUNTIMES

# Kernels are shared between the tests of one run, and kept out of the user's own cache.
_cache = tempfile.TemporaryDirectory()
os.environ["XDG_CACHE_HOME"] = os.environ.setdefault("COMPRESS_TEST_CACHE", _cache.name)
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(session, "PROCESSES", range(2, 3))  # tests check what is measured, and never how fast
    monkeypatch.setitem(RUNTIMES, "litert", RUNTIMES["litert"]._replace(default=False))  # converting takes seconds


class Cli:
    def __init__(self, capsys):
        self.capsys = capsys

    def text(self, *arguments):
        self.capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, arguments)))
        assert not stop.value.code, stop.value.code
        return self.capsys.readouterr().out

    def __call__(self, *arguments):
        return json.loads(self.text(*arguments, "--json"))

    def error(self, *arguments):
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, arguments)))
        assert str(stop.value.code).startswith("Error: ")
        return stop.value.code


@pytest.fixture
def cli(capsys):
    return Cli(capsys)
