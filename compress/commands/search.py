from functools import partial
from typing import Annotated

from typer import Option

from compress.commands import options as o
from compress.commands.groups import ModelOptions, TimingOptions, TrainingOptions
from compress.commands.output import emit_change


def search(
    model: o.Model,
    data: o.Data,
    speedup: Annotated[float | None, Option(help="The goal, against the same runtime and precision.")] = None,
    max_ms: Annotated[float | None, Option(help="Or a latency to stay under.")] = None,
    max_macs: Annotated[float | None, Option(help="Or MACs to stay under: a count, or a share up to 1.")] = None,
    runtime: o.Runtime = None,
    precision: o.Precision = "fp32",
    out: o.Out = None,
    *,
    network: ModelOptions,
    training: TrainingOptions,
    timing: TimingOptions,
    json: o.Json = False,
) -> None:
    """Choose a method per layer to reach a measured speed-up.

    A model that is not trained on the data is trained first, for as many epochs as the plan is then fine-tuned.
    """
    from compress import runtimes
    from compress.card import card_of
    from compress.files import validate
    from compress.graph.copying import copy_model
    from compress.methods import plan as plans
    from compress.report.document import save_picture
    from compress.report.style import Picture
    from compress.report.table import Table
    from compress.store import versioned
    from compress.store.results import ORIGINAL
    from compress.training import cluster
    from compress.training.settings import other_work
    from compress.workflows.network import name_classes
    from compress.workflows.search.search import Goal, Search
    from compress.workflows.single import before_and_after, teach
    from compress.workflows.spec import folder_name
    from compress.workflows.training_run import checkpoint_path, read_training
    from compress.workflows.variants import follow

    goal = validate(Goal, o.given(speedup=speedup, max_ms=max_ms, max_macs=max_macs), "The goal")
    bench = timing.bench([runtime or runtimes.default_runtime()], [precision], data)
    corpus = o.open_corpus(data)
    assert corpus
    original = network.open(model, corpus, training.seed)
    name_classes(original, corpus.dataset, retrain=True, seed=training.seed or 0)
    training_config = training.training_config()
    training_config.recipe_for(corpus)
    with training.joined():
        folder = cluster.on_first(partial(o.free_path, out, folder_name(f"{card_of(original).title}+plan")))
        pending = folder.with_name(f"{folder.name}.{plans.FILE}")  # until the folder is there, for a second try
        with cluster.agreed():  # only the first process times anything, while the others rest
            finder = Search(original, corpus, goal, bench) if cluster.rank() == 0 else None
        if card_of(original).trained != "all":
            beside = folder.with_name(f"{folder.name}.{ORIGINAL}")
            original = teach(original, copy_model, corpus, training_config, beside).model

        def choose() -> tuple[plans.Plan, Picture]:
            assert finder
            earlier = versioned.read(pending, plans.KIND, plans.Plan) if pending.exists() else None
            plan, frontier = finder.choose(original, earlier)
            if (begun := read_training(folder)) and begun.settings.get("steps") != plan.model_dump(mode="json")[
                "steps"
            ]:
                raise other_work(checkpoint_path(folder), "another plan than this goal needs")
            versioned.write(pending, plans.KIND, plan)
            return plan, frontier

        plan, frontier = cluster.on_first(choose)
        trained = teach(
            original, partial(follow, plan, corpus=corpus), corpus, training_config, folder, plan.model_dump()
        )
    out = folder
    pending.rename(out / plans.FILE)
    save_picture(frontier, out)
    table = Table.of("plan", "The plan", [{"layer": step.layer, "change": step.title} for step in plan.steps])
    result = before_and_after(original, trained, "plan", bench, corpus, out)
    met, verdict = goal.judge(result)
    emit_change(
        json,
        result,
        {"out": out, "plan": plan.model_dump()["steps"], "goal_met": met},
        [verdict, table, f"Saved to {out}, with {plans.FILE} and frontier.png"],
    )
