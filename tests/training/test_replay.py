"""What a CUDA graph asks of a training step, checked on the CPU. test_gpu.py replays real ones."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import compress
from compress.card import example_for, update_card
from compress.measure.corpus import Corpus
from compress.tasks import recipe_for
from compress.training import on_device
from compress.training.loop import Trainer
from compress.training.replay import is_replayable
from compress.workflows.network import prepare_to_train
from tests.helpers import TINY, colours

WAITS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}  # for a value from the GPU


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls.append((func, tree_map_only(torch.Tensor, lambda tensor: tensor.shape, (args, kwargs))))
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("name", "methods"), [("mobilenet-v1", ["l1", "ghost-pe"]), ("mobilenet-v2", ["drop", "resize", "micro"])]
)
def test_each_step_launches_the_same_operators_and_passes_no_value_to_or_from_the_host(name, methods, monkeypatch):
    monkeypatch.setattr(on_device, "find_spec", lambda name: None)  # PyTorch's own layers, as on a GPU
    corpus, parent = Corpus(colours(count=30)), compress.create(name, 3, 16)
    prepare_to_train(parent, corpus)
    update_card(parent, trained="all")
    model = parent
    for method in methods:
        model = compress.swap(model, method, example_for(model))
    task = corpus.task(model, "train")
    trainer = Trainer(model.train(), task, recipe_for("classify"), teacher=parent, inherited=True)
    assert task.replayable and is_replayable(model) and trainer.features

    steps = [Operators(), Operators()]
    for number, step in enumerate(steps):
        batch = task.batch(torch.arange(4) + 4 * number, trainer.recipe, number, torch.Generator(), trainer.device)
        trainer.optimiser.zero_grad()
        with step:
            trainer._backward(*batch)
    assert steps[0].calls == steps[1].calls
    operators = {operator for operator, _ in steps[1].calls}
    assert torch.ops.aten.convolution_backward.default in operators
    assert torch.ops.aten.lift_fresh.default not in operators  # a tensor made from Python's numbers
    assert not [operator for operator in operators if WAITS & set(operator.tags)]


def test_a_users_own_network_is_not_replayed():
    assert not is_replayable(compress.create(TINY, size=16))
