import json
from pathlib import Path

import numpy as np
import pytest

from compress import UserError
from compress.study.spec import read_study
from compress.training.loop import Trainer
from tests.helpers import TINY, colours, write

STUDY = f"""model = '{TINY}'
data = "données/colours.npz"
methods = ["ghost-pe", "l1"]
epochs = 3
original_epochs = 12
runtimes = ["onnxruntime"]
seconds = 0.1

[training]
batch_size = 16
"""


@pytest.fixture
def study():
    Path("my studies/données").mkdir(parents=True)
    colours(Path("my studies/données/colours.npz"))
    return write(Path("my studies/colours.toml"), STUDY)


def test_a_file_saved_on_windows_reads_the_same_and_a_misspelt_key_gets_a_suggestion(study):
    clean = read_study(study)
    assert read_study(write(study, "\ufeff" + STUDY.replace("\n", "\r\n\r\n"))) == clean
    with pytest.raises(UserError, match="colours.toml: unknown key 'epoch'. Did you mean 'epochs'"):
        read_study(write(study, STUDY.replace("\nepochs", "\nepoch")))


def test_a_run_trains_measures_reports_and_then_does_only_what_is_left(cli, study, monkeypatch):
    first = cli("run", study, "--seeds", 2)
    baseline, ghost, pruned = first["models"]
    assert min(model["top1"] for model in first["models"]) > 90 and first["images"] == 15
    assert baseline["macs"] > ghost["macs"] >= pruned["macs"]
    assert ghost["latency"][0]["median_ms"] > 0 and ghost["score_difference"]["verdict"]
    assert {"report.md", "comparison-fp32.csv", "accuracy-latency-fp32.png", "training.svg"} <= {
        path.name for path in Path("runs/colours/report").iterdir()
    }
    assert str(Path.cwd()) not in (stored := Path("runs/colours/result.json").read_text()) and TINY not in stored
    assert [len(model["runs"]) for model in json.loads(stored)["models"]] == [2, 2, 2]

    monkeypatch.setattr(Trainer, "fit", lambda *_: pytest.fail("it trained again"))
    assert cli("run", study, "--seeds", 2) == first
    assert "epochs was 3 and is now 4" in cli.error("run", study, "--epochs", 4)
    assert Path("runs/colours/result.json").read_text() == stored


def test_mistakes_are_found_before_anything_is_written(cli, study):
    write(study, STUDY + '[[variants]]\nmethod = "micro"\nlayers = "nothing"')
    assert "matches no pointwise unit" in cli.error("run", study)
    write(Path("mine/thesis.txt"), "precious")
    assert "already exists" in cli.error("run", study, "--out", "mine")
    assert not Path("runs").exists() and list(Path("mine").iterdir()) == [Path("mine/thesis.txt")]


def test_the_test_split_has_no_say_in_the_weights(cli):
    arrays = dict(np.load(colours()))
    np.savez("other.npz", **arrays | {"y_test": arrays["y_test"][::-1], "x_test": 255 - arrays["x_test"]})
    for name in ("colours", "other"):
        cli("train", TINY, "--data", f"{name}.npz", "--epochs", 2, "--out", name)
    assert Path("colours/model.safetensors").read_bytes() == Path("other/model.safetensors").read_bytes()
