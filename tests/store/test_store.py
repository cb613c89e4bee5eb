import errno
import json
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import geometric_mean, median

import pytest
import torch

import compress
from compress.card import example_for
from compress.files import claimed
from compress.measure.corpus import Corpus
from compress.report.analysis import Analysis
from compress.store import results, versioned
from compress.store.folder import fingerprint
from compress.tasks import recipe_for
from compress.training.checkpoint import Checkpoint
from compress.training.loop import Trainer
from compress.workflows import training_run
from tests.helpers import TINY, mixed, result
from tests.weights import lively

VERSION_1 = Path(__file__).parents[1] / "fixtures/version-1"


def test_a_moved_folder_loads_in_a_new_process():
    model = compress.create("tcpd-compressed", 2, 32)
    x = example_for(model)
    small = lively(compress.swap(compress.swap(model, "ghost-pe", x), "l1", x, macs=0.9), x)
    compress.save(small, "here")
    shutil.move("here", "là bas")
    code = "import compress as c, torch; m = c.load('là bas'); torch.save(m(c.card.example_for(m)), 'y')"
    subprocess.run([sys.executable, "-c", code], check=True)
    torch.testing.assert_close(torch.load("y"), small(x))
    assert {path.name for path in Path("là bas").iterdir()} == {"model.json", "model.safetensors"}


def test_a_folder_runs_no_code_unless_asked():
    compress.save(model := compress.create(TINY), "own")
    with pytest.raises(compress.UserError, match="--trust-code"):
        compress.load("own")
    assert fingerprint(compress.load("own", trust_code=True)) == fingerprint(model)


def test_nothing_is_overwritten_and_a_full_disk_leaves_no_half_file(monkeypatch):
    compress.save(mixed(), "model")
    results.write(Path("result.json"), result())
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    with pytest.raises(compress.UserError, match="already exists"):
        compress.save(mixed(), "model")

    def full(path, content):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full)
    for attempt in (
        lambda: compress.save(mixed(), "other"),
        lambda: results.write(Path("result.json"), result(label="B")),
    ):
        with pytest.raises(OSError, match="No space"):
            attempt()
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == before and not Path("other").exists()


def test_two_runs_cannot_claim_one_folder():
    with claimed(Path("run")), pytest.raises(compress.UserError, match="Another run"), claimed(Path("run")):
        pass


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:300], "cut short"),
        (lambda text: text.replace('"version": ', '"version": 99'), "version 99"),
        (lambda text: text.replace('"model":"ghost-pe"', '"model":"other"'), "name exactly one"),
    ],
)
def test_a_bad_result_file_is_named(damage, message):
    results.write(path := Path("there.json"), result())
    path.write_text(damage(path.read_text()))
    with pytest.raises(compress.UserError, match=f"there.json.*{message}"):
        results.read(path)


@pytest.mark.parametrize("name", ["ghost-pe", "micro", "l1"])
def test_version_1_model_folders_open(name):
    model, wanted = compress.load(VERSION_1 / name), json.loads((VERSION_1 / "outputs.json").read_text())[name]
    x = torch.linspace(-2, 2, 3 * 16 * 16).view(1, 3, 16, 16)
    assert model(x)[0].tolist() == pytest.approx(wanted, abs=1e-3)


def test_version_1_results_open_whole():
    stored, read = json.loads((VERSION_1 / "result.json").read_text()), results.read(VERSION_1)
    kept = read.model_dump(mode="json", exclude_unset=True)
    assert kept | {"format": "compress-result", "version": 1} == stored
    times = {
        (timing["model"], timing["runtime"]): geometric_mean(map(median, timing["samples_ms"]))
        for timing in stored["timings"]
    }
    wanted = times["baseline", "onnxruntime"] / times["ghost-pe", "native"]
    assert Analysis(read).gains(read.models[1], "fp32")["total"].value == pytest.approx(wanted)


def test_a_version_1_checkpoint_continues():
    model, path = compress.load(VERSION_1 / "l1"), Path(shutil.copy(VERSION_1 / "l1.checkpoint", "."))
    trainer = Trainer(model, Corpus("digits").task(model, "train"), recipe_for("classify", epochs=2))
    assert len(trainer.fit(resume=Checkpoint(path, {"seed": 0}))) == 2
    assert {int(state["step"]) for state in trainer.optimiser.state.values()} == {40}  # 20 batches in each epoch
    assert (
        versioned.read(VERSION_1 / "l1" / training_run.FILE, training_run.KIND, training_run.Training).settings[
            "method"
        ]
        == "l1"
    )
