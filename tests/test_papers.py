"""The study files give the papers' counts."""

import pytest

import compress
from compress.card import example_for
from compress.workflows.spec import Study, read_study
from compress.workflows.variants import build
from tests.helpers import ROOT

# Millions of parameters, and of MACs in each row's convention, of the structures that match the Ghost paper's tables.
RECOVERED = {
    2: {
        "baseline": (3.311, 567.716),
        "ghost": (1.744, 309.514),
        "micro": (1.693, 366.790),
        "ghost-pe": (1.747, 309.517),
    },
    3: {"baseline": (3.217, 46.344), "ghost": (1.650, 24.435), "micro": (1.600, 29.043), "ghost-pe": (1.653, 24.438)},
    4: {"baseline": (3.309, 46.344), "ghost": (1.743, 24.435), "micro": (1.692, 29.043), "ghost-pe": (1.746, 24.438)},
    5: {"baseline": (3.309, 582.947), "micro": (1.692, 371.831), "ghost-pe": (1.746, 314.558)},
    6: {
        "baseline": (2.353, 299.494),
        "ghost": (1.777, 226.283),
        "micro": (1.841, 246.822),
        "ghost-pe": (1.781, 226.287),
    },
    7: {"baseline": (2.297, 91.142), "ghost": (1.691, 67.901), "micro": (1.776, 71.715), "ghost-pe": (1.695, 67.906)},
    8: {"baseline": (2.412, 91.142), "ghost": (1.806, 67.901), "micro": (1.891, 71.715), "ghost-pe": (1.811, 67.906)},
    9: {
        "baseline": (2.353, 299.494),
        "ghost": (1.873, 243.834),
        "ghost-pe": (1.873, 243.835),
        "ghost-pc": (1.873, 243.835),
    },
    10: {"baseline": (2.352, 319.084), "ghost-pc": (1.780, 245.877)},
}


@pytest.mark.parametrize("table", RECOVERED)
def test_ghost_paper_counts(table):
    study = Study(**read_study(ROOT / f"benchmarks/ghost-paper/table-{table}.toml"))
    model, found = study.open(), {}
    for variant in study.entrants():
        counts, paper = compress.count(build(variant, model), example_for(model)), study.published[variant.title]
        macs = counts.conventions[paper.convention] / 1e6
        if variant.method == "l1":
            assert macs == pytest.approx(paper.macs_m, rel=0.03)
        else:
            found[variant.title] = round(counts.params / 1e6, 3), round(macs, 3)
    assert found == RECOVERED[table]


def test_tcpd_counts():
    model = compress.create("tcpd", 5, 384)
    whole, backbone = (compress.count(part, example_for(model)) for part in (model, model.backbone))
    assert (whole.params, round(whole.conventions["conv+bn"] / 1e6, 2)) == (945_178, 491.55)
    assert round(backbone.conventions["conv+bn"] / 1e6, 1) == 365.6
    small = compress.count(compress.create("tcpd-compressed", 20, 384), example_for(model))
    assert (small.params, round(small.conventions["conv+bn"] / 1e6, 2)) == (185_881, 188.75)


@pytest.mark.parametrize("path", sorted(ROOT.glob("benchmarks/*/*.toml")), ids=lambda path: path.stem)
def test_study_files_are_valid(path):
    study = Study(**read_study(path))
    task = "detect" if study.model == "tcpd" else "classify"
    assert all(study.recipe_for(variant, task).epochs for variant in study.entrants())
