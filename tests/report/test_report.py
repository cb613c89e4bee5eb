import csv
import html
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from compress.report import document, headline, tables
from compress.report.analysis import Analysis
from compress.store import results
from tests.helpers import result

HOSTILE = ["<script>alert(1)</script>", "=1+1", "a|b", "50%_x", "[x]$\\frac{ 模ðą«--"]


def compose(*found):
    for number, each in enumerate(found):
        results.write(Path(f"{number}.json"), each)
    return document.compose([Path(f"{number}.json") for number in range(len(found))])


def table(section, name):
    return next(each for each in section.tables if each.name == name)


def records(found):
    return [{name: cell.text + cell.mark for name, cell in zip(found.header, row, strict=True)} for row in found.rows]


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr(document, "MOST_PLOTTED", 0)


def test_the_three_gains_are_kept_apart_and_fewer_macs_can_be_slower():
    analysis = Analysis(result({"baseline": 4, "fewer": 5}))
    gains = {kind: gain.value for kind, gain in analysis.gains(analysis.models[1], "fp32").items()}
    assert gains == pytest.approx({"method": 0.8, "runtime": 2, "total": 1.6}, rel=0.01)
    assert "0.80× slower" in tables.gains(analysis, "fp32").rows[1][1].text


def test_the_answer_is_the_fastest_within_the_loss():
    analysis = Analysis(result({"baseline": 4, "near": 3, "far": 1}, scores={"baseline": 90, "near": 89.5, "far": 85}))
    assert ": near on native" in headline.answer(analysis, 1) and ": far on native" in headline.answer(analysis, 6)


def test_cpus_merge_against_their_own_baselines_and_a_change_of_rank_is_named(no_plots):
    (section,) = compose(result({"baseline": 4, "x": 2}, "A"), result({"baseline": 10, "x": 20}, "B"))
    gains = table(section, "cpu-gains")
    assert [cell.value for cell in gains.rows[0][3:]] == pytest.approx([2, 0.5], rel=0.01)
    assert gains.notes[0] == "On native in fp32, baseline beats x on B, and loses to it on A."


def test_unlike_results_are_never_compared(no_plots):
    assert len(compose(result(), result(size=64), result(threads=2), result(label="B"))) == 3
    other = result(label="B")
    other.models[1] = other.models[1].model_copy(update={"params": 5})
    (section,) = compose(result(), other)
    rows = records(table(section, "summary"))
    assert [(row["model"], row["A: native (ms)"] != "–", row["B: native (ms)"] != "–") for row in rows] == [
        ("baseline", True, True),
        ("ghost-pe", True, False),
        ("ghost-pe (2)", False, True),
    ]


def test_one_table_gives_cost_accuracy_and_the_time_on_each_cpu(no_plots):
    times, long_name = {"baseline": 4, "same": 3, "worse": 2}, "a board with a name that fits over no column"
    scored = result(times, "A", {"baseline": 90, "same": 89.9, "worse": 80})
    for entry, noise in zip(scored.models, (0, 1, 1), strict=True):
        entry.runs[0].jackknife[0] += noise
    (section,) = compose(result({name: 10 * ms for name, ms in times.items()}, long_name), scored)
    summary = section.digest[1]
    _, same, worse = records(summary)
    assert [part for part in section.digest if not isinstance(part, str)] == [summary]
    assert (same["change"], worse["change"], worse["top-1 (%)"], worse["MACs (M)"]) == (
        "−0.1†",
        "−10.0",
        "80.0",
        "0.333",
    )
    times = [float(worse[f"CPU {cpu}: {runtime} (ms)"]) for cpu in (1, 2) for runtime in ("native", "ONNX Runtime")]
    assert times == pytest.approx([20, 40, 2, 4], rel=0.01) and f"CPU 1 is {long_name}." in " ".join(summary.notes)

    document.write([section], Path("out"))
    with Path("out/summary.csv").open(encoding="utf-8") as file:
        marked = [(row["change"], row["change mark"]) for row in csv.DictReader(file)]
    assert marked[1:] == [("-0.1", "†"), ("-10.0", "")]
    assert "& 80.0 & $-$10.0 &" in Path("out/report.tex").read_text()


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    folder, times = tmp_path_factory.mktemp("report"), dict(zip(HOSTILE, (9, 100, 20, 3, 50), strict=True))
    for number, label in enumerate(HOSTILE[:2]):
        results.write(folder / f"{number}.json", result(times, label, dict.fromkeys(HOSTILE, 90)))
    document.write(document.compose([folder / "0.json", folder / "1.json"]), folder)
    return folder


def test_labels_stay_text_in_markdown_and_csv(hostile):
    page = MarkdownIt("commonmark").enable("table").render((hostile / "report.md").read_text())
    assert set(HOSTILE) <= set(map(html.unescape, re.findall(r"<td[^>]*>([^<]*)</td>", page)))
    with (hostile / "comparison-fp32.csv").open() as file:
        assert [row["model"] for row in csv.DictReader(file)] == [name.replace("=", "'=") for name in HOSTILE]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles_with_a_caption_for_each_table_and_figure(hostile, tmp_path):
    command = ["pdflatex", "-halt-on-error", f"-output-directory={tmp_path}", "report.tex"]
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, cwd=hostile)
    assert done.returncode == 0 and b"too large" not in done.stdout, done.stdout[-800:]
    text = (hostile / "report.tex").read_text()
    assert r"50\%\_x" in text and text.count(r"\caption") == len([*hostile.glob("*.csv"), *hostile.glob("*.pdf")])
    assert not [file for file in hostile.glob("*.pdf") if b"/Type3" in file.read_bytes()]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_shows_its_plots_and_sorts_in_a_browser_without_a_network(hostile, tmp_path):
    probe = """<script>addEventListener("load", () => {
        const table = document.querySelector("table");
        [...table.querySelectorAll("button")].find(button => button.textContent.endsWith("native (ms)")).click();
        document.title = [...table.tBodies[0].rows].map(row => row.cells[0].textContent).join(";")
            + ";" + [...document.images].filter(image => image.naturalWidth).length;
    })</script>"""
    page = (hostile / "report.html").read_text()
    assert not re.search(r'(src|href)="(?!data:)', page)
    Path("page.html").write_text(page + probe)
    flags = (
        "--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update --dump-dom"
    )
    options = [*flags.split(), "--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path}/profile"]
    options += ["--no-sandbox"] * (os.geteuid() == 0)
    dom = subprocess.run(
        ["chromium", *options, (tmp_path / "page.html").as_uri()], capture_output=True, text=True, timeout=120
    )
    shown = html.unescape(re.search("<title>(.*?)</title>", dom.stdout)[1]).split(";")
    assert shown == [*(HOSTILE[place] for place in (3, 0, 2, 4, 1)), str(len(list(hostile.glob("*.svg"))))]
