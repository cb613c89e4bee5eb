"""Run again, a command continues only the same work, and changes nothing otherwise."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from compress import UserError
from compress.card import Preprocess, update_card
from compress.files import claimed
from compress.measure.corpus import Corpus
from compress.report import document
from compress.training.loop import Trainer
from compress.training.settings import NOT_IN_VERSION_1, check_same
from compress.workflows.code import code_fingerprint
from tests.helpers import ROOT, picture, write

NET = """from torch import nn
def make():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 16, 1), nn.ReLU(), nn.Conv2d(16, 8, 1), nn.ReLU(),
                         nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2))
"""
COMMON = "--size", 16, "--data", "data", "--epochs", 4, "--batch-size", 8, "--out", "out"
QUICK = "--runtime", "onnxruntime", "--seconds", 0.1
TRAIN = "train", "net.py:make", *COMMON
RUN = "run", "--model", "net.py:make", *COMMON, *QUICK, "--methods", "ghost"


@pytest.fixture(autouse=True)
def files(monkeypatch):
    monkeypatch.setattr(document, "MOST_PLOTTED", 0)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    write(Path("net.py"), NET)
    for number in range(80):
        name = ("2", "10")[number % 2]
        picture(Path(f"data/{name}/{number // 2}.bmp"), (250 * (number % 2), number, 0), (16, 16))


def snapshot():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def refused(cli, *arguments):
    before, message = snapshot(), cli.error(*arguments)
    assert snapshot() == before
    return message


def exchange_the_classes():
    """Every name and every file's length stay the same."""
    for old, new in (("2", "spare"), ("10", "2"), ("spare", "10")):
        Path("data", old).rename(Path("data", new))


def interrupt(monkeypatch, cli, *arguments):
    steps = Trainer.steps
    with monkeypatch.context() as patch:
        patch.setattr(
            Trainer, "steps", lambda self, epoch, title: sys.exit("Error: ") if epoch == 3 else steps(self, epoch)
        )
        cli.error(*arguments)


def as_version_1(record):
    kept = {
        key: value for key, value in record["settings"].items() if key not in (*NOT_IN_VERSION_1, "stretch", "resize")
    }
    return {key: record[key] for key in ("format", "history", "start") if key in record} | {
        "version": 1,
        "settings": kept,
    }


def first_conventions(model, *_, **__):
    update_card(model, class_names=("10", "2"), preprocess=Preprocess(size=(16, 16), stretch="min-max", resize="fit"))


@pytest.fixture
def version_1(cli, monkeypatch):
    """Makes a `train` as the first format recorded it, with that release's resampling and order of classes."""

    def make(finished):
        with monkeypatch.context() as patch:
            patch.setattr("compress.workflows.single.keep_conventions", first_conventions)
            if finished:
                cli(*TRAIN)
                record = Path("out/training.json")
                record.write_text(json.dumps(as_version_1(json.loads(record.read_text()))))
            else:
                interrupt(monkeypatch, cli, *TRAIN)
                with safe_open("out.checkpoint", "pt") as file:
                    record = as_version_1(json.loads(file.metadata()["run"]))
                tensors = {name: tensor.clone() for name, tensor in load_file("out.checkpoint").items()}
                save_file(tensors, "out.checkpoint", {"run": json.dumps(record)})

    return make


@pytest.mark.parametrize("finished", [True, False])
def test_other_pixels_code_normalisation_or_command_are_refused(cli, monkeypatch, finished):
    cli(*TRAIN) if finished else interrupt(monkeypatch, cli, *TRAIN)
    swap = "swap", "--method", "ghost-pe", "--model", "net.py:make", *COMMON, *QUICK
    assert "method was none and is now ghost-pe" in refused(cli, *swap)
    assert "other preprocessing" in refused(cli, *TRAIN, "--mean", 0.5)
    write(Path("net.py"), NET.replace("ReLU", "ReLU6", 1))
    assert "other model code" in refused(cli, *TRAIN)
    write(Path("net.py"), "# Only a comment.\n" + NET)
    exchange_the_classes()
    assert "other settings: other pixels." in refused(cli, *TRAIN)
    exchange_the_classes()
    assert len(cli(*TRAIN)["history"]) == 4


@pytest.mark.parametrize("finished", [True, False])
def test_version_1_work_continues_as_it_began_if_its_val_score_repeats(cli, version_1, finished):
    version_1(finished)
    exchange_the_classes()
    assert "its weights scored 100.0 on val, and score 0.0" in refused(cli, *TRAIN)
    exchange_the_classes()
    assert cli(*TRAIN)["top1"] == cli(*TRAIN)["top1"] == 100
    card = json.loads(Path("out/model.json").read_text())
    assert (card["class_names"], card["preprocess"]["resize"]) == (["10", "2"], "fit")


def test_a_report_names_what_an_earlier_release_made(cli, monkeypatch):
    monkeypatch.setattr("compress.workflows.variants.prepare_to_train", first_conventions)
    assert "earlier release" not in cli(*RUN)["schedule"]
    record = Path("out/ghost/training.json")
    record.write_text(json.dumps(as_version_1(json.loads(record.read_text()))))
    Path("out/result.json").unlink()
    assert cli(*RUN)["schedule"].endswith("made by an earlier release, with its methods: ghost")


def test_the_listing_is_the_digest_that_version_1_recorded():
    recorded = json.loads((ROOT / "tests/fixtures/version-1/l1/training.json").read_text())
    assert Corpus("digits").listing == recorded["settings"]["data"]


def test_a_setting_that_a_record_lacks_is_its_fields_default():
    check_same({"seed": 0}, {"seed": 0, "features": 0.0}, Path("old"))
    with pytest.raises(UserError, match="features was 0.0 and is now 10"):
        check_same({"seed": 0}, {"seed": 0, "features": 10.0}, Path("old"))


def test_the_code_fingerprint_follows_the_wiring_and_constants_but_not_the_weights():
    class Net(nn.Module):
        def __init__(self, function):
            super().__init__()
            self.conv, self.function = nn.Conv2d(3, 3, 1), function
            update_card(self, preprocess=Preprocess(size=(4, 4)))

        def forward(self, x):
            return self.function(x, self.conv(x))

    two, three = torch.tensor(2.0), torch.tensor(3.0)
    functions = [
        *(lambda x, y: x - y, lambda x, y: y - x),
        *(lambda _, y: y * 2, lambda _, y: y * 3, lambda _, y: y * two, lambda _, y: y * three),
    ]
    first, second = ([code_fingerprint(Net(function)) for function in functions] for _ in range(2))
    assert first == second and len(set(first)) == len(functions)


def test_a_refused_run_trains_and_writes_nothing(cli):
    cli(*RUN)
    assert "epochs was 4 and is now 5" in refused(cli, *RUN, "--epochs", 5)
    write(Path("study.toml"), 'variants = [{ method = "l1" }, { method = "ghost", cheap_kernel = 3 }]')
    assert "cheap_kernel was 1" in refused(cli, *RUN[:-2], "study.toml")
    with claimed(Path("out")):
        assert "Another run" in refused(cli, *RUN)
        assert "Another run" in refused(cli, *TRAIN)
    shutil.rmtree("out/original")
    assert "other starting weights" in refused(cli, *RUN)


def test_a_strangers_run_folder_runs_no_code_and_is_not_written_through(cli):
    cli(*RUN)
    write(Path("theirs.py"), "open('ran', 'w').close()\n" + NET)
    card = Path("out/ghost/model.json")
    card.write_text(card.read_text().replace("net.py:make", "theirs.py:make"))
    cli(*RUN, "--runtime", "torch")
    assert "theirs.py" in card.read_text() and not list(Path().rglob("ran"))
    Path("out/report/report.md").unlink()
    Path("out/report/report.md").symlink_to(write(Path("thesis.txt"), "precious").resolve())
    assert "is a link" in refused(cli, *RUN)


def test_two_commands_at_once_get_a_default_path_each(cli):
    with claimed(Path("runs/bench.json")):
        assert cli("bench", "net.py:make", "--size", 16, *QUICK)["out"] == str(Path("runs/bench-2.json"))


def test_a_detector_begun_before_the_settings_for_crowds_goes_on_without_them(cli, monkeypatch):
    monkeypatch.setattr("compress.data.synthetic.SCENES", 40)
    command = "train", "tcpd-compressed", "--data", "synthetic", "--epochs", 1, "--out", "out"
    cli(*command)
    record = json.loads((path := Path("out/training.json")).read_text())
    path.write_text(json.dumps(record | {"settings": record["settings"] | {"balance": 0.5}}))
    assert "balance was 0.5 and is now 1.0" in refused(cli, *command)
    for name in ("balance", "foreground_cells", "boxes_per_batch", "short_finish", "box_prior"):
        del record["settings"][name]
    path.write_text(json.dumps(record))
    assert cli(*command)["history"] == record["history"]
    monkeypatch.setattr("compress.commands.groups.TrainingOptions.changes", lambda _: {"balance": 1})
    assert "balance was 0.0 and is now 1.0" in refused(cli, *command)


def test_such_a_detector_is_found_done_once_it_has_been_continued(cli, monkeypatch):
    monkeypatch.setattr("compress.data.synthetic.SCENES", 40)
    command = "train", "tcpd-compressed", "--data", "synthetic", "--epochs", 4, "--out", "out"
    interrupt(monkeypatch, cli, *command)
    with safe_open("out.checkpoint", "pt") as file:
        record = json.loads(file.metadata()["run"])
    del record["settings"]["balance"]
    tensors = {name: tensor.clone() for name, tensor in load_file("out.checkpoint").items()}
    save_file(tensors, "out.checkpoint", {"run": json.dumps(record)})
    assert cli(*command)["history"] == cli(*command)["history"]


def test_a_detector_begun_without_feature_distillation_goes_on_without_it(cli, monkeypatch):
    monkeypatch.setattr("compress.data.synthetic.SCENES", 40)
    command = "train", "tcpd-compressed", "--data", "synthetic", "--epochs", 1, "--out", "out"
    cli(*command)
    record = json.loads((path := Path("out/training.json")).read_text())
    record["settings"] |= {"features": 0.0, "features_rate": 1.0}
    path.write_text(json.dumps(record))
    assert cli(*command)["history"] == record["history"]
    monkeypatch.setattr("compress.commands.groups.TrainingOptions.changes", lambda _: {"features": 1})
    assert "features was 0.0 and is now 1.0" in refused(cli, *command)
