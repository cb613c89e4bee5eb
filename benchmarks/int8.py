"""How often each runtime's int8 model gives the same label as the fp32 model, over all of a dataset."""

import torch

import compress
from benchmarks import common
from compress.card import card_of, example_for
from compress.measure.corpus import Corpus
from compress.report.table import Cell, Table, number


def main() -> None:
    parser = common.parser(__doc__, "int8")
    parser.add_argument("models", nargs="+", help="trained classifiers' folders")
    parser.add_argument("--data", required=True)
    arguments = parser.parse_args()
    corpus, records = Corpus(arguments.data), list[dict[str, Cell | str]]()
    for model in map(compress.load, arguments.models):
        tasks, images = (
            [corpus.task(model, split) for split in corpus.dataset.splits],
            [corpus.quantisation_images(model)],
        )
        labels = {}
        for setting in (("native", "fp32"), ("native", "int8"), ("onnxruntime", "int8"), ("openvino", "int8")):
            run = compress.compile(model, example_for(model), *setting, calibration=images)
            labels[setting] = torch.cat([task.predict(run)[:, 0, 1] for task in tasks])
        truth = labels.pop(("native", "fp32"))
        agreement = {
            runtime: number(100 * (own == truth).double().mean().item(), 1) for (runtime, _), own in labels.items()
        }
        records.append({"model": card_of(model).title, **agreement})
    answer = f"Over all {len(truth):,} images of {corpus.dataset.name}."
    common.publish(arguments.out, "int8 against fp32", answer, Table.of("int8", "The same label (%)", records))


if __name__ == "__main__":
    main()
