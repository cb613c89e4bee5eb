import pytest

import compress
from compress import machine, runtimes
from compress.data import synthetic
from compress.measure.corpus import Corpus
from compress.measure.timing import session
from tests.helpers import TINY, colours, needs_native

QUICK = "--seconds", 0.1


def by_runtime(model):
    return {(timing["runtime"], timing["precision"]): timing for timing in model["latency"]}


def test_a_runtime_that_fails_leaves_the_others_timed(cli, monkeypatch):
    build = runtimes.build

    def failing(job, runtime, precision):
        if runtime == "openvino":
            raise KeyError("no such layer")
        return build(job, runtime, precision)

    monkeypatch.setattr(runtimes, "build", failing)
    (model,) = cli("bench", TINY, "--size", 16, "--runtime", "openvino,onnxruntime", *QUICK)["models"]
    timings = by_runtime(model)
    assert "no such layer" in timings["openvino", "fp32"]["skipped"] and "median_ms" in timings["onnxruntime", "fp32"]


@needs_native
@pytest.mark.skipif("AVX2" not in machine.instruction_sets(), reason="needs AVX2")
def test_avx2_holds_the_runtimes_that_can_be_held_and_says_so(cli, monkeypatch):
    targets, environments, build, measure = [], [], runtimes.build, session.measure
    monkeypatch.setattr(runtimes, "build", lambda job, *rest: targets.append(job.target) or build(job, *rest))
    monkeypatch.setattr(session, "measure", lambda *given: environments.append(given[2].environment) or measure(*given))
    found = cli("bench", TINY, "--size", 16, "--avx2", *QUICK)
    timings = by_runtime(found["models"][0])
    assert found["machine"]["held_to"] == "AVX2" and "cannot be held" in timings["onnxruntime", "fp32"]["skipped"]
    assert "median_ms" in timings["native", "fp32"] and "median_ms" in timings["openvino", "fp32"]
    assert set(targets) == {"x86-64-avx2"} and environments == [{"ONEDNN_MAX_CPU_ISA": "AVX2"}]


def test_a_detector_keeps_its_score_in_int8(cli, monkeypatch):
    monkeypatch.setattr(synthetic, "SCENES", 200)
    data = "--data", "synthetic"
    trained = cli("train", "tcpd-compressed", *data, "--epochs", 6, "--batch-size", 8, "--out", "tcpd-folder")
    (model,) = cli("bench", "tcpd-folder", *data, "--runtime", "onnxruntime", "--precision", "int8", *QUICK)["models"]
    timing = by_runtime(model)["onnxruntime", "int8"]
    assert trained["map50"] > 20 and timing["precision_used"] == "int8"
    assert timing["agreement"]["sqnr_db"] > 15 and timing["val_score"] > 20
    assert timing["score"] == pytest.approx(trained["map50"], abs=5)


def test_calibration_images_stay_within_a_budget_and_are_the_same_however_they_were_decoded():
    corpus = Corpus(colours())
    assert corpus.quantisation_images(compress.create(TINY, size=640)).nbytes < 128 << 20
    model = compress.create(TINY, size=16)
    alone = corpus.calibration(model)
    corpus.task(model, "train")
    assert corpus.calibration(model).equal(alone) and len(alone) == 60
