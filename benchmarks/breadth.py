"""Native's lead where it was not tuned: on networks, sizes, widths and methods that are drawn at random."""

import contextlib
import random
from statistics import geometric_mean

import torch
from torch import nn

from benchmarks import common
from compress.errors import UserError
from compress.measure.latency import TimingConfig
from compress.methods import PAPER_METHODS
from compress.report.table import Table
from compress.store.results import BASELINE

NETWORKS = {  # each with the number that its sides must be a multiple of
    **dict.fromkeys(("mobilenet-v1", "mobilenet-v2"), 1),
    **dict.fromkeys(("tcpd", "unet", "yolo"), 32),
    **dict.fromkeys(("timm:mobilenetv3_small_100", "timm:efficientnet_b0", "timm:lcnet_100"), 1),
    **dict.fromkeys(("timm:regnety_004", "timm:resnet18"), 1),
    **dict.fromkeys(("torchvision:shufflenet_v2_x1_0", "torchvision:mnasnet1_0", "torchvision:squeezenet1_1"), 1),
}
LEAST_SIDE, MOST_SIDE = 32, 512


def drawn(count: int, seed: int) -> dict[str, nn.Module]:
    """Each network comes up once before any comes up again. A method that cannot take its network is drawn again."""
    draw, models = random.Random(seed), dict[str, nn.Module]()
    order = draw.sample(list(NETWORKS), len(NETWORKS))

    def side(step: int) -> int:
        return step * round(LEAST_SIDE * (MOST_SIDE / LEAST_SIDE) ** draw.random() / step)

    while len(models) < count:
        name, method = order[len(models) % len(order)], draw.choice((BASELINE, *PAPER_METHODS))
        size, width = (side(NETWORKS[name]), side(NETWORKS[name])), round(draw.uniform(0.35, 1), 2)
        model = common.network(name, size, draw.choice((2, 10, 20)), width)
        with contextlib.suppress(UserError):
            models[f"{name} ×{width} at {size[0]}x{size[1]}, {method}"] = common.variant(model, method)
    return models


def main() -> None:
    parser = common.parser(__doc__, "breadth")
    parser.add_argument("--count", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=30, help="for timing them all")
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # so that the weights, and with them the cached conversions, are the same on each run
    bench = TimingConfig(precisions=common.PRECISIONS, threads=arguments.threads, seconds=arguments.seconds)
    analysis = common.timed(drawn(arguments.count, arguments.seed), bench)
    tables, summaries = [], []
    for precision in bench.precisions:
        records = [{"model": entry.name} | common.side_by_side(analysis, entry, precision) for entry in analysis.models]
        tables.append(Table.of(precision, precision, records, common.left_out(analysis, precision)))
        leads = [lead.value for entry in analysis.models if (lead := analysis.gains(entry, precision)["runtime"])]
        summaries.append(
            f"in {precision} by {geometric_mean(leads):.2f}× in the geometric mean of {len(leads)}, and by "
            f"{min(leads):.2f}× at worst"
        )
    answer = f"Against the fastest of {common.peers(analysis)}, native leads {'; '.join(summaries)}."
    title = f"Random networks, seed {arguments.seed}, on {bench.threads} thread{'s' * (bench.threads > 1)}"
    common.publish(arguments.out, title, answer, *tables)


if __name__ == "__main__":
    main()
