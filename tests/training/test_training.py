import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import compress
from compress.measure.corpus import Corpus
from compress.store.folder import fingerprint
from compress.tasks import recipe_for
from compress.training.checkpoint import Checkpoint
from compress.training.features import Features, Tapped
from compress.training.loop import Trainer
from tests.helpers import TINY, colours, write
from tests.weights import lively


def trainer(size=16, count=60, teacher=None, **changes):
    torch.manual_seed(0)
    model = compress.create(TINY, size=size)
    task = Corpus(colours(count=count)).task(model, "train")
    return Trainer(model, task, recipe_for("classify", **{"epochs": 4, "batch_size": 16} | changes), teacher=teacher)


def stop_at(monkeypatch, epoch, action):
    steps = Trainer.steps

    def intercepted(self, number, *rest):
        if number == epoch:
            action(self)
        return steps(self, number, *rest)

    monkeypatch.setattr(Trainer, "steps", intercepted)


@pytest.mark.parametrize("changes", [{"average": 0.5, "jitter": 0.2}, {"name": "paper"}])
def test_resuming_is_bit_identical(monkeypatch, changes):
    whole, checkpoint = trainer(**changes), Checkpoint(Path("checkpoint"), {"seed": 0})
    history = whole.fit()
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        stop_at(patch, 2, sys.exit)
        trainer(**changes).fit(resume=checkpoint)
    stop_at(monkeypatch, 0, lambda _: pytest.fail("it started again"))
    resumed = trainer(**changes)
    assert resumed.fit(resume=checkpoint) == history
    assert fingerprint(resumed.model) == fingerprint(whole.model)
    with pytest.raises(compress.UserError, match="seed was 0 and is now 1"):
        trainer(**changes).fit(resume=Checkpoint(checkpoint.path, {"seed": 1}))


@pytest.mark.parametrize("count", [1, 5, 17])
def test_sets_that_would_leave_a_batch_of_one_train_on_a_1x1_map(count):
    own = trainer(size=2, count=count, epochs=1)
    before = fingerprint(own.model)
    assert len(own.fit()) == 1 and fingerprint(own.model) != before


def test_a_diverged_run_keeps_its_last_good_checkpoint(monkeypatch):
    checkpoint = Checkpoint(Path("checkpoint"), {})
    stop_at(monkeypatch, 2, lambda self: setattr(self, "rate", 1e30))
    with pytest.raises(compress.UserError, match=r"epoch 3/4: training diverged.*epoch 2 is kept"):
        trainer().fit(resume=checkpoint)
    fresh = trainer()
    assert len(checkpoint.restore(torch.nn.ModuleList([fresh.model]), fresh.optimiser)) == 2
    assert all(parameter.isfinite().all() for parameter in fresh.model.parameters())


def test_a_student_follows_its_teacher_against_the_labels():
    teacher = compress.create(TINY, size=16)
    teacher[-1].bias.data = torch.tensor([0.0, 20, 0])
    student = trainer(teacher=teacher, epochs=10, learning_rate=0.02)
    student.fit()
    assert student.task.predict(student.model)[:, 0, 1].eq(1).all()


def test_a_model_that_cannot_be_channels_last_is_trained_swapped_and_run(cli):
    name, data = TINY.replace(":tiny", ":Viewing"), ["--data", colours(), "--epochs", 3, "--batch-size", 16]
    cli("train", name, "--size", 16, *data, "--out", "parent")
    cli(
        "swap",
        "--model",
        "parent",
        "--trust-code",
        "--method",
        "ghost-pe",
        *data,
        "--runtime",
        "torch",
        "--seconds",
        0.1,
    )
    model, x = compress.load("parent", trust_code=True), torch.randn(2, 3, 16, 16)
    assert len(trainer(teacher=model, epochs=1).fit()) == 1
    torch.testing.assert_close(torch.as_tensor(compress.compile(model, x, "torch")(x.numpy())), model(x))


def test_two_torchrun_processes_agree_and_write_once():
    script = """
import json, os, pathlib
from compress.commands import main
from compress.store.folder import fingerprint
from compress.tasks.classify import Classify
from compress.training.loop import Trainer

fit, headline, seen = Trainer.fit, Classify.headline, []
def watched(self, *arguments):
    history = fit(self, *arguments)
    pathlib.Path(f"rank{os.environ['RANK']}").write_text(json.dumps([fingerprint(self.model), seen]))
    return history
Trainer.fit = watched
Classify.headline = lambda self, predictions: seen.append(len(predictions)) or headline(self, predictions)
main()
"""
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    command = ["train", TINY, "--data", colours(), "--epochs", "2", "--batch-size", "16", "--out", "out", "--json"]
    done = subprocess.run(
        [*launch, write(Path("watch.py"), script), *command], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["images"] == 15
    wanted = [fingerprint(compress.load("out", trust_code=True)), [13, 13]]
    assert [json.loads(Path(f"rank{rank}").read_text()) for rank in (0, 1)] == [wanted, wanted]


@pytest.mark.parametrize(
    ("method", "options"), [("l1", {"macs": 0.6, "layers": "all"}), ("ghost-pe", {"layers": "all"})]
)
def test_features_are_compared_channel_for_channel(method, options):
    parent, x = compress.create(TINY, size=16), torch.randn(8, 3, 16, 16)
    student = compress.swap(lively(parent, x), method, x, calibration=[x], **options)
    features = Features(student, parent)

    def missed():
        with features.watching():
            student(x)
        return features.loss(Tapped(parent, features.layers)(x)[1])

    matched = missed()
    features.channels = {name: channels.roll(1) for name, channels in features.channels.items()}
    features.moved = set(features.channels)
    assert 0 < matched < 0.3 * missed()


def test_a_training_leaves_one_line(capsys, monkeypatch):
    own = trainer()
    monkeypatch.setattr("compress.console.PATIENCE", 3600)
    capsys.readouterr()
    history = own.fit(own.task, title="small")
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"small: loss {history[-1]['loss']:.3f}, val top1 {history[-1]['val']:.1f} at epoch 4 (")


def test_batch_norm_ends_with_the_mean_over_the_last_epochs_batches():
    run = trainer(epochs=1)
    run.fit()
    first, norm = run.model[:2]
    means = [first(inputs).mean(dim=(0, 2, 3)) for inputs, _ in run._epoch(0)[1]]
    torch.testing.assert_close(norm.running_mean, torch.stack(means).mean(dim=0), atol=1e-5, rtol=1e-4)
    assert norm.momentum == 0.1


def test_frozen_batch_norm_statistics_stay_as_they_are():
    run = trainer(epochs=1)
    norm = run.model[1]
    norm.momentum = 0.0
    run.fit()
    assert not norm.running_mean.any()
