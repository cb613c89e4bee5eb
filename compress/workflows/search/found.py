"""What a search gives back."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from compress.card import example_for, preprocess_of
from compress.files import check_free, staged
from compress.methods import plan as plans
from compress.report import frontier
from compress.report.analysis import Analysis, fastest
from compress.report.document import save_picture
from compress.report.style import Picture
from compress.store import folder, versioned
from compress.store.results import BASELINE, ORIGINAL
from compress.workflows.search.search import Search, summary
from compress.workflows.search.trial import Trial
from compress.workflows.search.verdict import CHOSEN

PASSED = "passed"  # the subfolder of the other models


@dataclass(frozen=True)
class Found:
    """Scores are those that the search chose by: on val, or from the user's `evaluate`."""

    name: str
    model: nn.Module = field(repr=False)
    plan: plans.Plan = field(repr=False)
    runtime: str
    precision: str
    calibration: Tensor | None = field(repr=False)  # that its int8 was built from
    epochs: int
    ms: float
    speedup: float  # against the original in fp32, on the same runtime
    metric: str
    score: float
    original_score: float
    max_loss: float | None
    passed: tuple["Found", ...] = field(default=(), repr=False)  # the others that were timed, the original first

    @property
    def example(self) -> Tensor:
        """An input of the size that the model was timed at, which may be smaller than the original's."""
        return example_for(self.model)

    def __str__(self) -> str:
        height, width = preprocess_of(self.model).size
        return (
            f"The model found ({summary(self.plan.steps)}) takes {self.ms:.3g} ms at {height}×{width} on "
            f"{self.runtime} in {self.precision}, {self.speedup:.2f}× as fast as the original in fp32 there, and its "
            f"{self.metric} is {self.score:.1f} against {self.original_score:.1f} on the data that chose it."
        )

    def facts(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("name", "precision", "epochs", "ms", "speedup")}
        return own | {"val_score": self.score, "changes": summary(self.plan.steps)}

    def _frontier(self, measured: Analysis | None) -> Picture:
        """Times are those of the last measurement where it has them, so that the plot agrees with the answer."""
        fresh = {key: timed.ms for key, timed in measured.timed.items()} if measured else {}
        original_ms = fresh.get((BASELINE, self.runtime, "fp32"), self.ms * self.speedup)

        def candidate(found: Found) -> frontier.Candidate:
            is_original = not found.plan.steps
            model = CHOSEN if found is self else BASELINE if is_original else found.name
            ms = fresh.get((model, self.runtime, found.precision), original_ms / found.speedup)
            name = ORIGINAL if is_original else found.name
            return frontier.Candidate(name, self.runtime, found.precision, ms, found.score, is_original)

        candidates = [candidate(found) for found in (self, *self.passed)]
        start = next(each for each in candidates if each.is_original and each.precision == "fp32")
        if measured and (peer := fastest(measured.peers(measured.baseline, "fp32"))):
            candidates.append(start := replace(start, runtime=peer.timing.runtime, ms=peer.ms))
        return frontier.plot(candidates, start, self.metric, self.max_loss)

    def write(self, path: Path, measured: Analysis | None = None) -> None:
        path.parent.mkdir(exist_ok=True)
        folder.write(self.model, path, calibration=self.calibration)
        versioned.write(path / plans.FILE, plans.KIND, self.plan)
        for other in self.passed:
            if other.plan.steps:
                other.write(path / PASSED / other.name)
        if self.passed:
            save_picture(self._frontier(measured), path)

    def save(self, path: str | Path) -> None:
        """A model folder that exports as it stands, with the plan, the plot and the other trained models."""
        check_free(Path(path))
        with staged(Path(path)) as scratch:
            self.write(scratch)


def found_by(search: Search, chosen: Trial) -> Found:
    trials = search.trials
    originals = {trial.precision: trial for trial in trials if not trial.steps}
    trained = [trial for trial in trials if trial.steps]

    def describe(trial: Trial) -> Found:
        model = search.model_of(trial)
        share = trial.cost.share * (originals[trial.precision].cost.share if trial.steps else 1)
        return Found(
            name=f"plan-{trained.index(trial) + 1}" if trial.steps else f"{ORIGINAL}-{trial.precision}",
            model=model,
            plan=plans.Plan(steps=trial.steps),
            runtime=search.meter.runtime,
            precision=trial.precision,
            calibration=search.subject.calibration(model) if trial.precision == "int8" else None,
            epochs=trial.epochs,
            ms=trial.cost.amount,
            speedup=1 / share,
            metric=search.subject.metric,
            score=trial.judgement.score,
            original_score=originals["fp32"].judgement.score,
            max_loss=search.goal.max_loss,
        )

    return replace(describe(chosen), passed=tuple(describe(trial) for trial in trials if trial != chosen))
