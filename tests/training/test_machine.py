"""Devices, several processes, and memory."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from compress import UserError
from compress.training.device import choose_device
from compress.training.loop import Trainer
from tests.helpers import TINY, colours, write


@pytest.fixture
def gpu(monkeypatch):
    """One GPU of the capability that is given."""

    def install(*capability):
        answers = {
            "is_available": True,
            "device_count": 1,
            "get_device_name": "Card",
            "get_device_capability": capability,
        }
        for name, answer in (answers | {"get_arch_list": ["sm_75", "sm_80", "sm_100", "compute_100"]}).items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)

    return install


@pytest.mark.parametrize(
    ("capability", "usable"), [((6, 1), False), ((7, 0), False), ((8, 9), True), ((9, 0), False), ((12, 0), True)]
)
def test_a_gpu_is_used_only_if_pytorch_has_kernels_for_it(gpu, capsys, capability, usable):
    gpu(*capability)
    assert choose_device("cpu").type == "cpu" and choose_device().type == ("cuda" if usable else "cpu")
    if not usable:
        assert "no kernels for the Card" in capsys.readouterr().err
        with pytest.raises(UserError, match="no kernels.*--device cpu"):
            choose_device("cuda")


def test_more_processes_than_gpus_are_refused(gpu, monkeypatch):
    gpu(8, 0)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with pytest.raises(UserError, match="2 processes need a GPU each, and this machine has 1.*--device cpu"):
        choose_device()


def test_the_device_is_printed_and_a_missing_gpu_is_named(cli, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    command = "train", TINY, "--data", colours(), "--epochs", 1
    assert "finds no GPU" in cli.error(*command, "--device", "cuda")
    assert "Choose from: auto, cpu, cuda" in cli.error(*command, "--device", "gpu")
    monkeypatch.setattr(Trainer, "fit", lambda *_: sys.exit("Error: stopped"))
    cli.error(*command)
    assert "Training on cpu" in capsys.readouterr().err


@pytest.mark.parametrize(
    "failure", ["torch.empty(1 << 60, dtype=torch.uint8)", "raise torch.OutOfMemoryError('CUDA out of memory.')"]
)
@pytest.mark.parametrize("when", ["True", "self.training"])
def test_running_out_of_memory_gets_one_message(cli, failure, when):
    source = f"""import torch
class Greedy(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Conv2d(3, 3, 16), torch.nn.Flatten())
        self.eval()
    def forward(self, x):
        if {when}:
            {failure}
        return super().forward(x)
"""
    write(Path("greedy.py"), source)
    assert cli.error("train", "greedy.py:Greedy", "--data", colours()).startswith("Error: out of memory.")


def torchrun(script, *arguments):
    launch = (
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    )
    start = "import os\nfrom compress.commands import main\nfrom compress.measure.timing import session\n"
    write(Path("launch.py"), f"{start}session.PROCESSES = range(2, 3)\n{script}\nmain()\n")
    return subprocess.run([*launch, "launch.py", *map(str, arguments)], capture_output=True, text=True, timeout=300)


QUICK = "--epochs", 1, "--runtime", "onnxruntime", "--seconds", 0.1, "--device", "cpu", "--json"


def test_a_search_of_an_untrained_model_finishes_under_torchrun():
    done = torchrun("", "search", TINY, "--data", colours(), "--max-macs", 0.7, *QUICK)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["goal_met"] and len(list(Path("runs").glob("*/plan.json"))) == 1


def test_one_refused_process_stops_them_all_with_one_message():
    script = """
from compress import UserError
from compress.workflows.variants import Runner
def refuse(_): raise UserError("only the second")
if os.environ["RANK"] == "1": Runner.rehearse = refuse
"""
    done = torchrun(script, "run", "--model", TINY, "--data", colours(), "--methods", "l1", *QUICK)
    assert done.returncode and done.stderr.count("Error: only the second") == 1 and not Path("runs").exists()
