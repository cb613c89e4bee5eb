import json
import math
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from compress import UserError
from compress.report import document, headline, summary, tables, terminal
from compress.report.analysis import Analysis
from compress.report.as_json import as_json, recommendation
from compress.report.boxes import draw
from compress.report.machines import Group
from compress.store import results
from compress.store.results import Run, Score, Timing
from tests.helpers import ROOT, result, samples

IMAGES = 1000


def score(value, flips=0):
    """The first images are the right ones. `flips` of them change places with wrong ones, which adds only noise."""
    hits = np.arange(IMAGES) < round(value * IMAGES / 100)
    order = np.random.default_rng(0).permutation
    hits[order(np.flatnonzero(hits))[:flips]], hits[order(np.flatnonzero(~hits))[:flips]] = False, True
    return Score(value=value, jackknife=[100 * hits[np.arange(IMAGES) % 20 != block].mean() for block in range(20)])


def study(models, timings, untimed=None, split="test"):
    """A model is (val, test). A timing is (model, runtime, precision, ms), and then its own val and test if other."""
    plain = result(scores={"baseline": 0})

    def entry(name, val, test, flips=0):
        run = Run(seed=0, scores={"top1": test}, jackknife=score(test).jackknife, val=score(val, flips))
        methods = () if name in ("baseline", "original") else (name,)
        return plain.models[0].model_copy(update={"name": name, "methods": methods, "runs": [run]})

    def timing(model, runtime, precision, ms, *own):
        val, test, *flips = own or models[model]
        scores = {"score": test, "jackknife": score(test).jackknife, "val": score(val, *flips)}
        return Timing(model=model, runtime=runtime, precision=precision, samples_ms=samples(ms), **scores)

    parts = {
        "protocol": plain.protocol.model_copy(update={"split": split}),
        "models": [entry(name, *scores) for name, scores in models.items()],
        "uncompressed": [entry(name, *scores) for name, scores in (untimed or {}).items()],
        "timings": [timing(*each) for each in timings],
    }
    return Analysis(plain.model_copy(update=parts))


def on_native(**times):
    return [(name, "native", "fp32", ms) for name, ms in times.items()]


def test_the_choice_is_made_on_val_and_test_may_contradict_it():
    analysis = study({"baseline": (90, 90), "l1": (90, 86), "micro": (80, 95)}, on_native(baseline=4, l1=2, micro=1))
    text, chosen = headline.answer(analysis, 1), recommendation(analysis, 1)
    assert (chosen["model"], chosen["confirmed"]) == ("l1", False)
    assert "86.0 against baseline's 90.0, a change of −4.0" in text and "Test does not confirm" in text
    assert recommendation(analysis, 4)["confirmed"] and "Test confirms" in headline.answer(analysis, 4)


def test_the_loss_is_against_the_best_uncompressed_model():
    models, timings = {"baseline": (87, 87), "l1": (87, 87)}, on_native(baseline=4, l1=2)
    better = study(models, timings, {"original": (90, 90)})
    assert recommendation(better, 1) is None and "of original's top-1 on val: nothing" in headline.answer(better, 1)
    assert as_json(better)["models"][1]["score_difference"]["value"] == -3

    better_on_test_only = study(models, timings, {"original": (86, 90.2)})
    text = headline.answer(better_on_test_only, 1)
    assert "Against original, which scores 90.2 on test, the change is −3.2" in text and "does not confirm" in text


def test_the_interval_is_paired():
    analysis = study({"baseline": (90, 90), "l1": (90, 89.5)}, on_native(baseline=4, l1=2))
    change = recommendation(analysis, 1)["comparisons"][0]["change"]
    per_block = np.array([-2.0] * 5 + [0] * 15)  # five blocks of 50 images lose one each
    margin = 2.093 * per_block.std(ddof=1) / math.sqrt(20)
    assert (change["low"], change["high"]) == pytest.approx((-0.5 - margin, -0.5 + margin), abs=1e-3)


@pytest.mark.parametrize(("flips", "chosen"), [(0, "l1"), (40, "baseline")])
def test_a_loss_on_val_must_be_within_the_limit_by_its_own_noise(flips, chosen):
    analysis = study({"baseline": (90, 90), "l1": (89.5, 90, flips)}, on_native(baseline=4, l1=2))
    assert recommendation(analysis, 1)["model"] == chosen
    assert ("val is too small" in headline.answer(analysis, 1)) == (chosen == "baseline")


def test_without_a_test_split_nothing_is_confirmed():
    analysis = study({"baseline": (90, 90)}, on_native(baseline=4), split="val")
    assert recommendation(analysis, 1)["confirmed"] is None and "no test split" in headline.answer(analysis, 1)


def test_a_broken_artefact_is_shown_but_is_neither_reference_nor_recommendation():
    timings = [("native", "int8", 2), ("onnxruntime", "int8", 1, 30, 30.6), ("openvino", "int8", 6)]
    analysis = study({"baseline": (90, 90)}, [("baseline", *each) for each in timings])
    chosen = recommendation(analysis, 100)
    total = chosen["gains"]["total"]
    assert (chosen["runtime"], total["runtimes"], total["value"]) == ("native", ["openvino"], pytest.approx(3))
    row = [cell.text for cell in tables.comparison(analysis, "int8").rows[0]]
    assert row[3:] == ["2.00", "90.0", "1.00", "30.6 broken", "6.00", "90.0"]
    assert "possibly faster: onnxruntime and openvino in fp32" in headline.answer(analysis, 1)


def test_a_peer_is_judged_on_val_and_its_fp32_counts_where_that_is_faster():
    timings = [("native", "int8", 1), ("onnxruntime", "int8", 7), ("onnxruntime", "fp32", 3, 90, 50)]
    analysis = study({"baseline": (90, 90)}, [("baseline", *each) for each in timings])
    assert "Total gain: 3.00× (3.00–3.00) against baseline on onnxruntime in fp32" in headline.answer(analysis, 1)


def test_the_summary_marks_a_broken_artefact_and_a_peer_in_fp32():
    timings = [("native", "int8", 1, 30, 30), ("openvino", "int8", 7), ("openvino", "fp32", 3)]
    table = summary.table(Group.of(study({"baseline": (90, 90)}, [("baseline", *each) for each in timings]).result))
    int8 = dict(zip(table.header, table.rows[1], strict=True))
    assert (int8["native (ms)"].mark, int8["OpenVINO (ms)"].mark, int8["top-1 (%)"].value) == ("‡", "§", 90)
    assert "‡ Lost its accuracy" in table.notes[0] and "§ In fp32" in table.notes[0]


def test_a_study_in_two_precisions_is_one_table_in_80_columns(capsys, monkeypatch):
    runtimes, models = ("native", "litert", "onnxruntime", "openvino"), {"baseline": (90, 90), "ghost-pe": (80, 80)}
    timings = [(*setting, 123) for setting in product(models, runtimes, ("fp32", "int8"))]
    monkeypatch.setattr(terminal.stdout, "width", 80)
    terminal.show([summary.table(Group.of(study(models, timings).result))])
    text = capsys.readouterr().out
    assert text.count("ghost-pe") == 2 == text.count("-10.0")


def test_a_narrow_terminal_never_parts_a_time_from_its_score(capsys, monkeypatch):
    timings = [("baseline", runtime, "fp32", 7) for runtime in ("native", "onnxruntime", "openvino")]
    for width in range(40, 80, 3):
        monkeypatch.setattr(terminal.stdout, "width", width)
        terminal.show([tables.comparison(study({"baseline": (90, 90)}, timings), "fp32")])
        assert " ".join(capsys.readouterr().out.split()).count("7.01 90.0") == 3


def test_a_result_without_val_scores_says_so_and_still_knows_its_original():
    old = result(scores={"baseline": 83, "ghost-pe": 83})
    assert (
        "no val scores" in headline.answer(Analysis(old), 1) and recommendation(Analysis(old), 1)["chosen_on"] == "test"
    )
    old.models[0].runs[0] = old.models[0].runs[0].model_copy(update={"start": 86.0})
    assert "83.0 against original's 86.0, a change of −3.0 (no interval)" in headline.answer(Analysis(old), 1)


@pytest.fixture
def compose(monkeypatch):
    monkeypatch.setattr(document, "MOST_PLOTTED", 0)

    def compose(*found):
        for number, each in enumerate(found):
            results.write(Path(f"{number}/result.json"), each)
        return document.compose([Path(str(number)) for number in range(len(found))])

    return compose


def test_the_published_results_open(compose):
    paths = sorted(ROOT.glob("reports/*/result.json"))
    assert paths
    for path in paths:
        (section,) = document.compose([path])
        assert [model["name"] for model in section.data[0]["models"]] == [
            model["name"] for model in json.loads(path.read_text())["models"]
        ]


def test_one_machines_measurements_stand_together_and_are_never_paired(compose):
    run = result({"baseline": 4, "l1": 3}, scores={"baseline": 90, "l1": 90})
    search = result({"baseline": 5, "plan": 2.5}, scores={"baseline": 90, "plan": 89.5})
    (section,) = compose(run, search)
    (cpu,) = section.data
    assert [model["name"] for model in cpu["models"]] == ["baseline", "l1", "baseline (2)", "plan"]
    gains = cpu["models"][3]["gains"]["fp32"]
    assert (gains["method"]["value"], gains["total"]["value"]) == pytest.approx((2, 4), rel=0.01)
    assert cpu["models"][2]["gains"]["fp32"]["method"] is None and ": plan on native" in section.answer

    elsewhere = search.model_copy(update={"protocol": search.protocol.model_copy(update={"data": "other"})})
    assert len(compose(run, elsewhere)) == 2


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"precision":"fp32"', '"precision":"../../fp32"'),
        ('"runtime":"native"', '"runtime":"/native"'),
        ('"top1":90', '"top1":"high"'),
        ('"top1":90', '"top5":90'),
        ('"metric":"top1"', '"metric":"fame"'),
        ('"macs":1000000', '"macs":-1'),
    ],
)
def test_a_results_fields_are_validated(old, new):
    results.write(path := Path("result.json"), result(scores={"baseline": 90}))
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(UserError, match="result.json"):
        results.read(path)


def test_only_the_pixels_of_a_folders_own_pictures_reach_a_report(compose):
    Path("0").mkdir()
    Image.new("RGB", (4, 4)).save("private.png")
    Path("0/frontier.png").symlink_to(Path("private.png").resolve())
    Path("0/samples.png").write_text("not a picture")
    assert not compose(result())[0].pictures
    Path("0/samples.png").write_bytes(Path("private.png").read_bytes() + b"appended")
    (picture,) = compose(result())[0].pictures
    assert picture.name == "samples" and b"appended" not in picture.files["png"]


def test_control_characters_are_spelt_out_everywhere(cli, capsys):
    name, acting = "a\nb\x1b[31m\x00\x9b\u202e", set("\x1b\x00\x9b\u202e")
    results.write(Path("result.json"), result({"baseline": 2, name: 1}, name, {"baseline": 90, name: 90}))
    text = cli.text("report", "result.json", "--out", "out")
    assert r"a\nb\x1b[31m" in text and not acting & set(text + cli.error("report", "a\x1b[31m"))
    files = [path for path in Path("out").iterdir() if path.suffix not in (".png", ".pdf")]
    assert {path.suffix for path in files} == {".md", ".html", ".tex", ".json", ".csv", ".svg"}
    assert not [path for path in files if acting & set(path.read_text())]
    box = {"label": name + "\udcff", "score": 1, "box": (2, 8, 9, 12)}
    assert np.asarray(draw(Image.new("RGB", (16, 16)), [box])).any()
