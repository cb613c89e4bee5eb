"""Native's lead where it was not tuned: on random sizes, widths and methods, or on other families of network."""

import random
from statistics import geometric_mean

from torch import nn

import compress
from benchmarks import common
from compress.measure.latency import Bench
from compress.methods import METHODS
from compress.report.table import Cell, Table, number, ratio
from compress.store.results import BASELINE
from compress.workflows.network import Network
from tests.test_families import FAMILIES


def drawn(count: int, seed: int) -> dict[str, nn.Module]:
    draw, models = random.Random(seed), dict[str, nn.Module]()
    while len(models) < count:
        name, method = draw.choice(("mobilenet-v1", "mobilenet-v2", "tcpd")), draw.choice((BASELINE, *METHODS))
        step, width = 32 if name == "tcpd" else 1, round(draw.uniform(0.35, 1), 2)
        size = "x".join(str(step * round(32 * 16 ** draw.random() / step)) for _ in range(2))
        model = Network(model=name, size=size, width=width, classes=draw.choice((2, 10, 20))).open()
        models[f"{name} ×{width} at {size}, {method}"] = common.variant(model, method)
    return models


def main() -> None:
    parser = common.parser(__doc__, "breadth")
    parser.add_argument("--families", action="store_true", help="other families with Ghost-PE, at their own sizes")
    parser.add_argument("--count", type=int, default=16)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--precision", default="fp32")
    arguments = parser.parse_args()
    if arguments.families:
        models = {f"{name} + ghost-pe": common.variant(compress.create(name), "ghost-pe") for name in FAMILIES}
    else:
        models = drawn(arguments.count, arguments.seed)
    analysis = common.timed(models, Bench(precisions=(arguments.precision,), seconds=30))
    records, leads = list[dict[str, Cell | str]](), []
    for entry in analysis.models:
        native, other = analysis.lead(entry, arguments.precision), analysis.best_other(entry, arguments.precision)
        lead = analysis.gains(entry, arguments.precision)["runtime"]
        assert native and other and lead
        leads.append(lead.value)
        records.append(
            {
                "model": entry.name,
                "native (ms)": number(native.ms),
                "best peer (ms)": number(other.ms),
                "lead": ratio(lead),
            }
        )
    answer = f"Native leads by {geometric_mean(leads):.2f}× in the geometric mean, and by {min(leads):.2f}× at worst."
    title = "Other families" if arguments.families else f"Random shapes, seed {arguments.seed}"
    common.publish(arguments.out, title, answer, Table.of("leads", f"One thread, {arguments.precision}", records))


if __name__ == "__main__":
    main()
