import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

import compress
from compress.card import card_of
from compress.data import synthetic
from compress.files import Taken, claimed
from compress.workflows import demos, survey
from tests.helpers import ROOT, TINY, colours, needs_native, picture, write

QUICK = "--runtime", "onnxruntime", "--seconds", 0.1
OWN = "--model", TINY, "--size", 16


@pytest.mark.parametrize("launcher", [["-m", "compress"], [ROOT / "cli.py"]])
def test_help_imports_nothing_heavy(launcher):
    done = subprocess.run([sys.executable, "-X", "importtime", *launcher, "--help"], capture_output=True, text=True)
    assert "swap" in done.stdout and "typer" in done.stderr and "numpy" not in done.stderr


def test_swap_prints_before_and_after_in_80_columns_and_never_reuses_a_folder(cli):
    text = cli.text("swap", "--method", "ghost-pe", *OWN, *QUICK)
    assert all(word in text for word in ("baseline", "ghost-pe", "params", "MACs", "(ms)"))
    assert max(map(len, text.splitlines())) <= 80
    found = cli("swap", "--method", "ghost-pe", *OWN, *QUICK)
    assert found["macs"] < found["before"]["macs"] and len(list(Path("runs").glob("*/model.json"))) == 2


def test_a_models_own_input_is_recorded_in_its_folder(cli):
    own = "--model", "mobilenet-v1", "--size", 16, "--channels", 1, "--mean", 0.5, "--std", 0.25
    cli("swap", "--method", "ghost", *own, *QUICK, "--out", "grey")
    preprocess = card_of(compress.load("grey")).preprocess
    assert (preprocess.mean, preprocess.std) == ((0.5,), (0.25,))


def test_a_dry_run_writes_nothing(cli):
    found = cli("swap", "--method", "l1", "--macs", 0.7, *OWN, "--dry-run")
    assert "channels" in found["changes"]["3"] and not list(Path().iterdir())


def test_train_swap_eval_and_predict(cli):
    trained = cli("train", TINY, "--data", colours(), "--epochs", 12, "--batch-size", 16, "--out", "big")
    assert "--trust-code" in cli.error("eval", "big", "--data", colours())
    common = "--data", colours(), "--trust-code"
    small = cli("swap", "--method", "ghost-pe", "--model", "big", *common, "--epochs", 1, *QUICK, "--out", "small")
    assert f"against baseline's {trained['top1']:.1f}, a change of" in small["answer"]
    assert small["before"]["top1"] == trained["top1"] > 90
    scored = cli("eval", "small", *common, "--runtime", "onnxruntime", "--precision", "int8", "--split", "val")
    assert (scored["images"], scored["precision"]) == (13, "int8") and scored["top1"] > 90
    exported = cli("export", "small", *common, "--precision", "int8")
    assert min(scored["agreement"]["top1"], exported["agreement"]["top1"]) > 90
    (guess,) = cli("predict", "small", picture(Path("green.png"), (50, 200, 50)), "--trust-code")["predictions"]
    assert guess["label"] == "1"


def test_a_detector_through_the_same_commands(cli, monkeypatch):
    monkeypatch.setattr(synthetic, "SCENES", 40)
    found = cli(
        "run", "--data", "synthetic", "--methods", "l1", "--epochs", 1, "--original-epochs", 1, *QUICK, "--out", "run"
    )
    assert found["data"] == "synthetic" and found["models"][1]["latency"][0]["decode_ms"] > 0
    assert {"samples.png", "precision-recall.png", "classes.csv"} <= {
        path.name for path in Path("run/report").iterdir()
    }
    scored = cli("eval", "run/l1", "--data", "synthetic", "--runtime", "torch")
    assert scored["map50"] == pytest.approx(found["models"][1]["map50"], abs=0.01) and scored["ap50"]
    images = picture(Path("a/x.png")), picture(Path("b/x.jpg"))
    assert cli("predict", "run/l1", *images, "--threshold", 0, "--out", "seen")["predictions"][1]["boxes"]
    assert {path.name for path in Path("seen").iterdir()} == {"predictions.json", "x.png", "x-2.png"}


@needs_native
def test_inspect_accounts_for_every_mac(cli):
    found = cli("inspect", TINY, "--size", 16, "--profile")
    assert [layer["role"] for layer in found["layers"] if layer["swappable"]] == ["expand", "project", "expand"]
    assert {sum(each["macs"] for each in found[key]) for key in ("layers", "profile")} == {
        found["macs"],
        found["thop_macs"],
        found["fvcore_macs"],
    }


def test_inspect_holds_no_activations_of_a_large_input(cli, monkeypatch):
    real = cli("inspect", TINY, "--size", 32)["layers"]
    devices, trace = [], survey.trace
    monkeypatch.setattr(survey, "trace", lambda model, x: devices.append(x.device.type) or trace(model, x))
    large = cli("inspect", TINY, "--size", 2048)["layers"]
    assert devices == ["meta"] and [layer["swappable"] for layer in large] == [layer["swappable"] for layer in real]
    assert large[0]["macs"] == 1024 * 1024 * 16 * 3 * 9


@needs_native
def test_an_empty_cell_says_why(cli):
    write(Path("odd.py"), "from torch import nn\ndef make(): return nn.Sequential(nn.Conv2d(3, 4, 1), nn.Hardshrink())")
    text = cli.text("bench", "odd.py:make", "--size", 8, "--runtime", "native", *QUICK)
    assert "no kernel for hardshrink" in " ".join(text.split()) and "onnxruntime" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("swap", "--method", "gost"), "Did you mean 'ghost'"),
        (("swap", "--method", "ghost", "--model", "mobilnet-v2"), "Did you mean 'mobilenet-v2'"),
        (("swap", "--method", "ghost", *OWN, "--layers", "x*"), "matches no pointwise unit"),
        (("swap", "--method", "ghost", *OWN, "--out", "mine"), "already exists"),
        (("swap", "--method", "ghost", "--epochs", 3), "needs --data"),
        (("swap",), "--method"),
        (("train", TINY, "--data", "nowhere"), "no dataset at 'nowhere'"),
        (("train", TINY, "--data", "digits", "--out", "mine"), "already exists"),
        (("train", "tcpd", "--data", "digits"), "classification set"),
        (("run", "gone.toml"), "gone.toml is not a file"),
        (("bench", TINY, "--runtime", "onnx"), "Choose from: native"),
        (("bench", TINY, "--precision", "int8"), "Pass --data"),
        (("bench", TINY, "--out", "mine/thesis.txt"), "already exists"),
        (("export", TINY, "--size", 16, "--format", "tflite"), "Unknown format"),
        (("export", TINY, "--size", 16, "--out", "mine/thesis.txt/x.onnx"), "Check the path"),
        (("report", "mine"), "has no result.json"),
        (("predict", TINY, "mine/thesis.txt"), "Cannot read the image"),
    ],
)
def test_a_mistake_gets_one_message_and_loses_nothing(cli, arguments, message):
    write(Path("mine/thesis.txt"), "precious")
    assert message in cli.error(*arguments)
    assert {path: path.read_text() for path in Path().rglob("*") if path.is_file()} == {
        Path("mine/thesis.txt"): "precious"
    }


def test_the_demo_ends_with_a_search_that_is_repeated_only_if_it_no_longer_holds(cli, monkeypatch):
    monkeypatch.setattr(synthetic, "PICTURES", 700)
    monkeypatch.setitem(demos.DEMOS, "shapes", {"model": TINY, "size": 16, "methods": ["l1"], "epochs": 1})
    monkeypatch.setattr(demos, "load", partial(compress.load, trust_code=True))
    first = cli("run", *QUICK)
    assert "on onnxruntime" in first["search"]["answer"] and Path(first["search"]["out"], "plan.json").exists()
    folder = Path(first["out"])

    def search_again(*arguments, **options):
        with pytest.raises(Taken), claimed(folder):
            pass
        raise compress.UserError("searching again")

    monkeypatch.setattr(demos, "search_on_data", search_again)
    assert cli("run", *QUICK) == first
    assert "searching again" in cli.error("run", *QUICK, "--label", "another machine")
    assert (folder / "earlier-search/plan.json").exists()
