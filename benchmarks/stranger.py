"""A trained detector, treated as a stranger's module: pruned, and distilled on images without their labels."""

import tempfile
from pathlib import Path

import torch
from torch import nn

import compress
from benchmarks import common
from compress.card import card_of, example_for, preprocess_of, set_card
from compress.commands import main as command
from compress.files import write_bytes
from compress.measure.corpus import Corpus
from compress.report.table import Table, number

HELD_OUT = 40  # one in so many of the training images measures the agreement

# The network and its weights, without the card or the attributes by which the product knows TCPD.
FACTORY = """
import compress
from torch import nn


class Detector(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, images):
        return self.network(images)


def detector():
    network = compress.load({folder!r})
    del network.compress_card
    layers = {{name: value for name, value in vars(type(network)).items() if name in ("forward", "_maps_and_mask")}}
    network.__class__ = type("Network", (nn.Module,), layers)
    return Detector(network)
"""


def compressed(folder: Path, corpus: Corpus, macs: float, epochs: int) -> nn.Module:
    """Through the command line, which sees copies of the training images in a plain folder and nothing else."""
    height, width = preprocess_of(compress.load(folder)).size
    with tempfile.TemporaryDirectory() as scratch:
        factory, images, out = Path(scratch, "detector.py"), Path(scratch, "images"), Path(scratch, "small")
        factory.write_text(FACTORY.format(folder=str(folder)))
        for place, sample in enumerate(corpus.dataset.split("train")):
            assert isinstance(sample.image, Path)
            split = "train" if place % HELD_OUT else "val"
            write_bytes(images / split / f"{place}{sample.image.suffix}", sample.image.read_bytes())
        options = {"model": f"{factory}:detector", "size": f"{height}x{width}", "method": "l1", "macs": macs}
        options |= {"data": images, "epochs": epochs, "runtime": "onnxruntime", "seconds": 1, "out": out}
        try:
            command(["swap", *(f"--{name}={value}" for name, value in options.items())])
        except SystemExit as stop:
            if stop.code:
                raise
        return compress.load(out, trust_code=True)


def main() -> None:
    parser = common.parser(__doc__, "stranger")
    parser.add_argument("model", type=Path, help="a trained TCPD's folder")
    parser.add_argument("--data", required=True, help="its labels are read only to score")
    parser.add_argument("--split", help="by default the held-out one")
    parser.add_argument("--macs", type=float, default=0.66)
    parser.add_argument("--epochs", type=int, default=8)
    arguments = parser.parse_args()
    corpus, original = Corpus(arguments.data), compress.load(arguments.model)
    split, example = arguments.split or corpus.dataset.held_out, example_for(original)
    small = compressed(arguments.model.resolve(), corpus, arguments.macs, arguments.epochs)
    set_card(small, card_of(original))  # to decode its boxes
    models = {"original": original, "pruned and distilled": small}
    with torch.no_grad():
        scores = {name: corpus.score(model, split) for name, model in models.items()}
    records = [
        {
            "model": name,
            "MACs (M)": number(compress.count(model, example).macs, per=1e6),
            "mAP50": number(scores[name]["map50"], 1),
            "mAP50–95": number(scores[name]["map"], 1),
        }
        for name, model in models.items()
    ]
    before, after = (each["map50"] for each in scores.values())
    answer = (
        f"Pruned by l1 to {arguments.macs} of its MACs and distilled without labels to epoch {arguments.epochs}, its "
        f"mAP50 changes by {after - before:+.1f} on the {len(corpus.dataset.split(split)):,} {split} images of "
        f"{corpus.dataset.name}. This is one run."
    )
    common.publish(arguments.out, "A stranger's detector", answer, Table.of("stranger", "Accuracy", records))


if __name__ == "__main__":
    main()
