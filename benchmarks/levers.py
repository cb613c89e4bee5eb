"""What each lever of a search contributes: its plan is applied one kind of change at a time."""

from pathlib import Path

from torch import nn

import compress
from benchmarks import common
from compress import runtimes
from compress.card import card_of, example_for
from compress.measure.corpus import Corpus
from compress.measure.entries import describe
from compress.measure.latency import TimingConfig, result_of, time_models
from compress.methods import plan as plans
from compress.report import tables
from compress.report.analysis import NATIVE, Analysis, Timed, fastest, gain
from compress.report.table import Cell, Table, number, ratio
from compress.store import versioned
from compress.store.results import BASELINE, METRICS

LEVERS = {"resize": "a smaller input", "grey": "one colour", "drop": "blocks removed", "prune": "narrower layers"}
BLOCKS, TRAINED = "the papers' blocks", "distillation"


def stages(original: nn.Module, plan: plans.Plan, corpus: Corpus) -> dict[str, nn.Module]:
    """Each has the levers before it too, and is refitted but not trained."""
    models, steps = {}, []
    for lever in (*LEVERS.values(), BLOCKS):
        if added := [step for step in plan.steps if LEVERS.get(step.method, BLOCKS) == lever]:
            steps += added
            so_far = plans.Plan(steps=steps)
            models[lever] = plans.apply_plan(original, so_far, example_for(original), corpus.calibration(original))
    return models


def table(title: str, analysis: Analysis, precision: str) -> Table:
    peer = fastest(analysis.peers(analysis.baseline, "fp32"))
    assert peer
    chain: dict[str, Timed] = {f"the original on {peer.timing.runtime}": peer}
    for entry in analysis.models:
        chain[f"+ {NATIVE if entry is analysis.baseline else entry.name}"] = analysis.timed[entry.name, NATIVE, "fp32"]
    if precision != "fp32":
        chain[f"+ {precision}"] = analysis.timed[TRAINED, NATIVE, precision]
    records: list[dict[str, Cell | str]] = []
    for (lever, timed), before in zip(chain.items(), (None, *chain.values()), strict=False):
        entry = analysis.by_name[timed.timing.model]
        records.append(
            {
                "lever": lever,
                "MACs (M)": number(entry.macs, per=1e6),
                "ms": number(timed.ms),
                "its own gain": ratio(gain(before, timed)),
                "overall gain": ratio(gain(peer, timed)),
                METRICS[analysis.metric]: number(common.score_of(analysis, timed), 1),
            }
        )
    return Table.of(title, title, records, [tables.conditions(analysis)])


def levers_of(original: nn.Module, folder: Path, corpus: Corpus, seconds: float) -> Table:
    found, plan = compress.load(folder), versioned.read(folder / plans.FILE, plans.KIND, plans.Plan)
    models = {BASELINE: original, **stages(original, plan, corpus), TRAINED: found}
    precision = card_of(found).precision
    wanted = {(BASELINE, runtime, "fp32") for runtime in runtimes.default_peers()}
    wanted |= {(name, NATIVE, "fp32") for name in models} | {(TRAINED, NATIVE, precision)}
    bench = TimingConfig(precisions=(precision,), seconds=seconds)
    entries, protocol = describe(models, corpus)
    analysis = Analysis(result_of(entries, time_models(models, bench, corpus, only=wanted), bench, protocol))
    return table(analysis.subject, analysis, precision)


def main() -> None:
    parser = common.parser(__doc__, "levers")
    parser.add_argument(
        "--search",
        nargs=3,
        action="append",
        required=True,
        metavar=("ORIGINAL", "FOUND", "DATA"),
        help="a trained model's folder, the folder that the search made of it, and their data; may be repeated",
    )
    parser.add_argument("--seconds", type=float, default=10, help="for timing each search's models")
    arguments = parser.parse_args()
    found = [
        levers_of(compress.load(original), Path(folder), Corpus(data), arguments.seconds)
        for original, folder, data in arguments.search
    ]
    answer = "Each row adds one lever to those above it. Until distillation, a changed model is only refitted."
    common.publish(arguments.out, "What each lever contributes", answer, *found)


if __name__ == "__main__":
    main()
