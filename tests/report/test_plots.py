from itertools import combinations

import matplotlib as mpl
import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_rgb

from compress.report import bars, curves, frontier, style, summary, trade_offs
from compress.report.machines import comparable
from compress.store.results import Layer
from tests.helpers import result

METHODS = ("ghost", "ghost-pe", "ghost-pc", "micro", "l1", "width")


@pytest.fixture(autouse=True)
def figures_as_they_are(monkeypatch):
    monkeypatch.setattr(style.Picture, "of", lambda name, caption, figure: figure)


def study(models, label="A", scored=True):
    """A model is (ms, score), and has the method that it is named after."""
    scores = {name: score for name, (_, score) in models.items()}
    found = result({name: ms for name, (ms, _) in models.items()}, label, scores if scored else None)
    found.models[1:] = [entry.model_copy(update={"methods": (entry.name,)}) for entry in found.models[1:]]
    return found


def plotted(plot, *results, **options):
    (group,) = comparable(results)
    return plot(group, summary.rows(group), **options)


def trade_off(*results):
    return plotted(trade_offs.accuracy_against_latency, *results, max_loss=1)


def labels(axes):
    return {text.get_text(): text.get_window_extent() for text in axes.texts if text.get_gid() == "label"}


def markers(axes):
    return [line for line in axes.lines if len(line.get_xdata()) == 1]


@pytest.mark.parametrize("seed", range(4))
def test_the_labels_of_twelve_crowded_models_cover_no_label_or_marker(seed):
    random = np.random.default_rng(seed)
    names = [*METHODS, *(f"variant {number}" for number in range(4)), "a long name, " * 9]
    models = {name: (random.normal(3, 0.15), random.normal(89, 0.4)) for name in names}
    (axes,) = trade_off(study({"baseline": (4, 90), **models})).axes
    boxes = list(labels(axes).values())
    centres = axes.transData.transform([marker.get_xydata()[0] for marker in markers(axes)])
    assert len(boxes) == len(centres) == 13
    assert not [pair for pair in combinations(boxes, 2) if pair[0].overlaps(pair[1])]
    assert not [box for box in boxes if box.padded(2).count_contains(centres)]
    assert all(axes.bbox.count_contains(box.corners()) == 4 for box in boxes)


def test_models_at_the_same_spot_all_show():
    figure = trade_off(study({"baseline": (4, 90), **dict.fromkeys(METHODS[:4], (2, 85))}))
    for text in figure.axes[0].texts:
        text.set_visible(False)
    figure.set_dpi(300)
    (canvas := FigureCanvasAgg(figure)).draw()
    pixels = np.asarray(canvas.buffer_rgba())[..., :3] / 255
    for method in METHODS[:4]:
        colour = to_rgb(style.LOOKS[method,].colour)
        assert np.isclose(pixels, colour, atol=0.02).all(axis=-1).sum() > 100, method


def test_the_plain_model_shows_on_both_runtimes_and_the_arrow_gives_the_total_gain():
    (axes,) = trade_off(study({"baseline": (4, 90), "l1": (2, 89.5), "micro": (1, 88)})).axes
    assert set(labels(axes)) == {"baseline\non native", "baseline\non ONNX\nRuntime", "l1", "micro"}
    (arrow,) = (text.get_text() for text in axes.texts if "×" in text.get_text())
    assert float(arrow.split("×")[0]) == pytest.approx(4, rel=0.01)


def test_bars_are_of_the_paired_difference_and_stay_within_100():
    found = study({"baseline": (4, 99.5), "ghost": (3, 99), "l1": (2, 99.9)})
    for entry, noise in zip(found.models, ([3, -3, 0], [3, -3, 0], [3.5, -3.5, 0]), strict=True):
        entry.runs[0].jackknife[:] = entry.runs[0].scores["top1"] + np.array(noise)
    (axes,) = trade_off(found).axes
    (bar,) = (line.get_ydata() for line in axes.lines if line.get_alpha())  # ghost errs just as the baseline does
    margin = 4.303 * np.sqrt(2 * np.var([0.5, -0.5, 0]))
    assert list(bar) == pytest.approx([99.9 - margin, 100], abs=0.01) and max(axes.get_yticks()) == 100


def test_a_far_lower_score_is_written_out_and_does_not_squash_the_others():
    (axes,) = trade_off(study({"baseline": (4, 90), "ghost": (3, 89), "l1": (2, 88), "width": (2, 40)})).axes
    assert "width: 40.0" in labels(axes) and axes.get_ylim()[0] > 85


def test_a_method_keeps_its_look_whatever_else_is_in_the_report():
    first, second = (
        style.looks(comparable([study({"baseline": (4, 90), **dict.fromkeys(methods, (2, 90))})])[0])
        for methods in (("l1", "new"), (*METHODS, "other", "new"))
    )
    assert first["l1"] == second["l1"] and first["new"].marker == second["new"].marker
    assert len({look.colour for look in second.values()}) == len(second)


def test_each_cpu_has_a_panel_with_its_own_times():
    found = [study({"baseline": (4 * k, 90), "l1": (2 * k, 90)}, f"cpu {k}", scored=k == 1) for k in (1, 10, 100)]
    figure = trade_off(*found)
    assert [axes.get_title() for axes in figure.axes] == ["cpu 1", "cpu 10", "cpu 100"]
    fastest = [min(marker.get_xdata()[0] for marker in markers(axes)) for axes in figure.axes]
    assert fastest == pytest.approx([2, 20, 200], rel=0.01)
    assert len(plotted(bars.latency, *found).axes) == 3


def test_a_wild_interval_does_not_set_the_scale_of_the_latencies():
    found = study({"baseline": (4, 90)})
    found.timings[0].samples_ms[:2] = [[4e-4], [4e4]]
    (axes,) = plotted(bars.latency, found).axes
    assert 8 < axes.get_xlim()[1] < 20


def test_the_kernel_plot_names_the_costliest_and_agrees_with_the_table():
    found = study({"baseline": (4, 90), "l1": (2, 90)})
    names = [("stem",), ("blocks.1.expand", "blocks.1.project"), ("blocks.2", "head"), ("",)]
    for place, drift in ((0, 1), (2, 10)):  # the faster model was profiled while the machine was busy
        kernels = zip(names, (1, 6, 2.5, 0.5), strict=True)
        found.timings[place].layers.extend(Layer(layers=n, operators="add", macs=1, ms=ms * drift) for n, ms in kernels)
    (axes,) = plotted(bars.kernels, found).axes
    assert [bar[-1].get_x() + bar[-1].get_width() for bar in axes.containers] == pytest.approx([4, 2], rel=0.01)
    assert axes.texts[0].get_text() == "blocks.1 60%, blocks.2+ 25%, stem 10%"


def test_epochs_are_whole_and_counted_even_where_they_were_not_scored():
    found = study({"baseline": (4, 90)})
    history = found.models[0].runs[0].history
    history.append({"val": 80})
    assert curves.training(comparable([found])[0]) is None
    history += [{"loss": 1}, {"val": 90}]
    (axes,) = curves.training(comparable([found])[0]).axes
    assert list(axes.lines[0].get_xdata()) == [1, 3] and all(tick % 1 == 0 for tick in axes.get_xticks())


def test_the_frontier_counts_its_gain_from_the_original_on_its_fastest_peer():
    chosen = frontier.Candidate("plan-1", "native", "int8", 1, 89.5, False)
    here, peer = (frontier.Candidate("original", on, "fp32", ms, 90, True) for on, ms in (("native", 4), ("litert", 6)))
    (axes,) = frontier.plot([chosen, here, peer], peer, "top-1", 1).axes
    assert set(labels(axes)) == {"plan-1\nin int8", "original\non native", "original\non LiteRT"}
    assert {"6.00× as fast", "budget: 1 point"} <= {text.get_text() for text in axes.texts}


def test_the_frontier_takes_an_unchanged_model_and_a_score_that_is_no_percentage():
    original = frontier.Candidate("original", "native", "fp32", 4, -250, True)
    (axes,) = frontier.plot([original, original], original, "score", None).axes
    assert len(labels(axes)) == 1 and -250 in axes.get_yticks() and axes.get_ylabel() == "val score"


def test_names_are_never_given_to_tex():
    with mpl.rc_context({"text.usetex": True}):
        (axes,) = trade_off(study({"baseline": (2, 90), "a_b%": (1, 89)})).axes
    assert "a_b%" in labels(axes) and not any(text.get_usetex() for text in axes.texts)
