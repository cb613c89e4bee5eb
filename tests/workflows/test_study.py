import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from compress import UserError
from compress.data.pixels import Pixels
from compress.training.loop import Trainer
from compress.workflows.spec import only_methods, read_study
from tests.helpers import TINY, colours, picture, write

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
    assert ghost["latency"][0]["median_ms"] > 0
    assert ghost["score_difference"]["value"] == pytest.approx(ghost["top1"] - baseline["top1"])
    assert {"report.md", "comparison-fp32.csv", "accuracy-latency-fp32.png", "training.svg"} <= {
        path.name for path in Path("runs/colours/report").iterdir()
    }
    assert str(Path.cwd()) not in (stored := Path("runs/colours/result.json").read_text()) and TINY not in stored
    assert [len(model["runs"]) for model in json.loads(stored)["models"]] == [2, 2, 2]

    monkeypatch.setattr(Trainer, "fit", lambda *_: pytest.fail("it trained again"))
    assert cli("run", study, "--seeds", 2) == first
    assert "epochs was 3 and is now 4" in cli.error("run", study, "--epochs", 4)
    assert Path("runs/colours/result.json").read_text() == stored


def test_the_verdict_tells_a_ruined_variant_from_the_baseline(cli, study):
    ruined = '[[variants]]\nname = "untrained"\nfrom_scratch = true\ntraining = { epochs = 1, learning_rate = 1e-9 }'
    write(study, STUDY + ruined)
    baseline, variant = cli("run", study, "--methods", "untrained")["models"]
    assert baseline["top1"] > 90 and variant["top1"] < 50 and variant["score_difference"]["verdict"] == "worse"


def test_the_baseline_gets_the_variants_rate_and_teacher_and_eval_confirms_the_headline(cli, study):
    found = cli("run", study, "--methods", "ghost-pe", "--precision", "int8", "--out", "run")
    baseline, ghost = found["models"]
    uncompressed = [baseline, *found["uncompressed"]]
    trainings = {(model.get("learning_rate"), model.get("distilled")) for model in uncompressed}
    assert (ghost["learning_rate"], ghost["distilled"]) == (0.002, True)
    assert trainings >= {(0.002, True), (0.0005, False)}
    assert baseline["val_score"] == max(model["val_score"] for model in uncompressed)
    assert [timing["precision"] for timing in baseline["latency"]] == ["int8", "fp32"]
    assert "0.002" in Path("run/report/training.csv").read_text()

    chosen, common = found["recommendation"], ("--data", study.parent / "données/colours.npz", "--trust-code")
    again = cli(
        "eval", f"run/{chosen['model']}", *common, "--runtime", "onnxruntime", "--precision", chosen["precision"]
    )
    against = chosen["comparisons"][0]
    assert (again["top1"], chosen["chosen_on"]) == (chosen["score"], "val")
    assert (
        cli("eval", f"run/{against['reference']}", *common, "--runtime", "torch")["top1"] == against["reference_score"]
    )


def test_training_that_harms_the_baseline_leaves_it_the_original(cli, study, monkeypatch):
    fit = Trainer.fit

    def harmful(self, validation, checkpoint, title):
        history = fit(self, validation, checkpoint, title)
        if title != "original":
            self.model[-1].bias.data[0] = 1000
        return history

    monkeypatch.setattr(Trainer, "fit", harmful)
    found = cli("run", study, "--methods", "l1", "--seeds", 2, "--out", "run")
    assert Path("run/baseline/model.safetensors").read_bytes() == Path("run/original/model.safetensors").read_bytes()
    assert "the baseline is original" in found["schedule"] and found["recommendation"]["model"] == "baseline"
    assert found["models"][1]["score_difference"]["value"] < -50
    assert cli("run", study, "--methods", "l1", "--seeds", 2, "--out", "run") == found


def test_methods_picks_the_studys_own_variants():
    own = [{"method": "ghost-pe", "gate_offset": 0}, {"name": "half", "method": "l1", "macs": 0.5}]
    content = {"methods": ["micro"], "variants": own, "published": {"half": {}, "micro": {}}}
    assert only_methods(content, ["ghost-pe", "ghost"]) == {"variants": [own[0], {"method": "ghost"}], "published": {}}
    assert only_methods(content, ["l1", "half"]) == {"variants": [own[1]], "published": {"half": {}}}


def test_a_variants_model_is_relative_to_the_study(study):
    write(study, STUDY + '[[variants]]\nname = "other"\nmodel = "other.py:make"')
    assert read_study(study)["variants"][0]["model"] == str(Path("my studies/other.py:make"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[published]\nbaseline = { source = "x", convention = "convs" }', "convention"),
        ('from_scratch = true\nvariants = [{ method = "l1", from_scratch = false, model = "tcpd" }]', "inherits from"),
        ('variants = [{ name = "baseline.labels" }]', "is taken"),
    ],
)
def test_a_study_that_cannot_be_honoured_is_refused_when_it_is_read(study, text, message):
    with pytest.raises(UserError, match=message):
        read_study(write(study, text))


def test_each_image_is_decoded_once(cli, monkeypatch):
    for number in range(30):
        picture(Path(f"data/{number % 2}/{number}.png"), (200 * (number % 2), number, 0), (16, 16))
    decoded, decode = Counter(), Pixels.decode
    monkeypatch.setattr(Pixels, "decode", lambda sources, *rest: decoded.update(sources) or decode(sources, *rest))
    options = "--methods", "ghost,l1", "--epochs", 1, "--runtime", "onnxruntime", "--precision", "int8"
    cli("run", "--model", TINY, "--size", 16, "--data", "data", *options, "--seconds", 0.1)
    assert list(decoded.values()) == [1] * 30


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
