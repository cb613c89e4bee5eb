"""What runs only on a GPU."""

import pytest
import torch

import compress
from compress.card import example_for, update_card
from compress.graph.copying import copy_model
from compress.measure.corpus import Corpus
from compress.tasks import recipe_for
from compress.training import loop, replay
from compress.workflows.network import prepare_to_train
from tests.helpers import colours, error

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no GPU")


@pytest.mark.parametrize("method", [None, "ghost-pe", "l1"])
def test_replayed_steps_train_as_launched_ones_do(method, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    corpus, parent = Corpus(colours(count=62)), compress.create("mobilenet-v1", 3, 16)
    prepare_to_train(parent, corpus)
    update_card(parent, trained="all")
    start = compress.swap(parent, method, example_for(parent)) if method else parent
    options = {"teacher": parent, "inherited": True} if method else {}

    def trained():
        model, recipe = copy_model(start), recipe_for("classify", epochs=4, batch_size=8)
        trainer = loop.Trainer(model, corpus.task(parent, "train"), recipe, **options)
        replayed = trainer._replayed
        trainer.fit()
        return torch.nn.utils.parameters_to_vector(model.parameters()), replayed

    found, replayed = trained()
    assert isinstance(replayed, replay.Replayed) and len(replayed.captures) == 2
    monkeypatch.setattr(loop, "is_replayable", lambda model: False)
    wanted, _ = trained()
    assert error(found, wanted) < 1e-4 < error(torch.nn.utils.parameters_to_vector(start.parameters()), wanted)


def test_a_detector_trains_and_is_scored(tmp_path):
    corpus, model = Corpus("synthetic"), compress.create("tcpd-compressed", 3, 64)
    prepare_to_train(model, corpus)
    trainer = loop.Trainer(model, corpus.task(model, "train"), recipe_for("detect", epochs=3))
    on_gpu = trainer.fit(corpus.validation(model))[-1]["val"]
    validation = corpus.validation(model)
    assert on_gpu > 20 and validation.headline(validation.predict(model)) == pytest.approx(on_gpu, abs=0.5)
