"""Images per second in training, against a plain PyTorch loop with the same model, batch, optimiser and cores.

The two take turns, each time in a new process. Reading the images once is timed apart, since later epochs skip it.
"""

import itertools
import multiprocessing
import time
from collections.abc import Iterator
from statistics import median

import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision import transforms

import compress
from benchmarks import common
from compress.card import preprocess_of
from compress.data import open_dataset
from compress.data.dataset import Sample
from compress.measure.corpus import Corpus
from compress.report.table import Cell, Table, number
from compress.tasks import recipe_for
from compress.training import cluster
from compress.training.loop import Trainer
from compress.training.process import tune_for_training

WARM_UP, STEPS = 2, 8


class Images(torch.utils.data.Dataset):
    def __init__(self, samples: list[Sample], classes: list[str], model: nn.Module) -> None:
        preprocess = preprocess_of(model)
        side = preprocess.size[0]
        crop = transforms.RandomCrop(side, padding=4) if side <= 32 else transforms.RandomResizedCrop(side)
        finish = transforms.ToTensor(), transforms.Normalize(preprocess.mean, preprocess.std)
        self.samples, self.classes = samples, classes
        self.transform = transforms.Compose([crop, transforms.RandomHorizontalFlip(), *finish])

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        source = self.samples[index].image
        image = Image.fromarray(source) if hasattr(source, "shape") else Image.open(source).convert("RGB")
        return self.transform(image), self.classes.index(self.samples[index].label)


def plain_steps(model: nn.Module, images: Images, batch: int) -> Iterator[Tensor]:
    device = cluster.device()
    optimiser = torch.optim.AdamW(model.to(device).train().parameters())
    for inputs, labels in DataLoader(images, batch, shuffle=True, num_workers=8 * (device.type == "cuda")):
        loss = nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        yield loss.detach()


def rate(plain: bool, data: str, name: str, size: int, batch: int, answers: multiprocessing.SimpleQueue) -> None:
    dataset, start = open_dataset(data), time.perf_counter()
    model = compress.create(name, len(dataset.classes), size)
    if plain:
        steps = plain_steps(model, Images(dataset.split("train"), dataset.classes, model), batch)
    else:
        tune_for_training()
        steps = Trainer(model, Corpus(data).task(model, "train"), recipe_for("classify", batch_size=batch)).steps(0)
    ready = time.perf_counter() - start
    marks = [(loss.item(), time.perf_counter())[1] for loss in itertools.islice(steps, WARM_UP + STEPS)]
    answers.put((batch * STEPS / (marks[-1] - marks[WARM_UP - 1]), ready))


def main() -> None:
    parser = common.parser(__doc__, "training")
    parser.add_argument("--cifar100", default="cifar100", help="the name, or an .npz")
    parser.add_argument("--flowers", required=True, help="class folders")
    parser.add_argument("--rounds", type=int, default=3)
    arguments, context, records = (
        parser.parse_args(),
        multiprocessing.get_context("spawn"),
        list[dict[str, Cell | str]](),
    )
    jobs = {
        "CIFAR-100": (arguments.cifar100, "mobilenet-v1", 32, 128),
        "flowers": (arguments.flowers, "mobilenet-v2", 128, 64),
    }
    for title, job in jobs.items():
        found, answers = {True: [], False: []}, context.SimpleQueue()
        for _, plain in itertools.product(range(arguments.rounds), found):
            process = context.Process(target=rate, args=(plain, *job, answers))
            process.start()
            process.join()
            assert process.exitcode == 0
            found[plain].append(answers.get())
        theirs, ours = (median(speed for speed, _ in found[plain]) for plain in found)
        records.append(
            {
                "data": f"{title}: {job[1]}, {job[2]} px, batch {job[3]}",
                "plain loop": number(theirs),
                "compress": number(ours),
            }
            | {
                "ratio": number(ours / theirs, 2),
                "reading once (s)": number(median(ready for _, ready in found[False]), 1),
            }
        )
    answer = f"Medians of {arguments.rounds} rounds, on {cluster.device().type} with {torch.get_num_threads()} threads."
    common.publish(arguments.out, "Training speed", answer, Table.of("training", "Images per second", records))


if __name__ == "__main__":
    main()
