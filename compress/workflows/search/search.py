"""The search itself: forecast every plan, train the promising ones, and time what was trained."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial

from torch import nn

from compress.card import card_of, example_for, update_card
from compress.console import say
from compress.errors import UserError
from compress.graph.copying import float_copy
from compress.methods.plan import Plan, Step, apply_plan
from compress.runtimes import RUNTIMES
from compress.tasks import task_of
from compress.workflows.search import costs
from compress.workflows.search.allowance import Allowance, Judgement
from compress.workflows.search.climb import AIMED_ROUND, WORTH_TRYING, Climb
from compress.workflows.search.goal import Goal
from compress.workflows.search.journal import Journal
from compress.workflows.search.meter import Cost, Meter
from compress.workflows.search.solver import Forecast
from compress.workflows.search.subject import Subject
from compress.workflows.search.survey import OWN_LEVERS, Survey
from compress.workflows.search.trial import PAYS, ROUND_ENDS, Trial, end_of_round

# Towards a goal of speed:
TIMED_PLANS = 6
AIM_BEYOND = 0.015  # of the goal's cost
CLOSE = 0.04  # a plan that beats the goal by less than this is taken as it is


def _digest(steps: list[Step]) -> str:
    return hashlib.sha256(repr(steps).encode()).hexdigest()[:12]


def summary(steps: list[Step]) -> str:
    methods = [step.method for step in steps]
    parts = [f"input scaled by {step.options().scale:g}" for step in steps if step.method == "resize"]
    parts += ["one colour read"] * ("grey" in methods)
    counts = {
        "{} block{} removed": methods.count("drop"),
        "{} width{} narrowed": methods.count("prune"),
        "{} unit{} swapped": sum(method not in OWN_LEVERS for method in methods),
    }
    parts += [text.format(count, "s" * (count > 1)) for text, count in counts.items() if count]
    return ", ".join(parts) or "the original"


def _amount(goal: Goal, value: float) -> str:
    return f"{value:,.0f} MACs" if goal.max_macs else f"{value:.3g} ms"


def _out_of_reach(goal: Goal, best: Cost) -> UserError:
    return UserError(
        f"That goal is out of reach: the best reachable is {1 / best.at_most:.2f}×, "
        f"or {_amount(goal, best.at_most * best.original)}. Relax it, or try a smaller --size or --precision int8."
    )


def check_reach(goal: Goal, meter: Meter, precision: str) -> None:
    """Refuse a goal of speed that needs no change, or that none meets. It needs no trained weights."""
    original = meter.subject.original
    example = example_for(original)
    if not (steps := Survey(original, example, meter.subject.damage).smallest()):
        raise UserError("No method can make this model cheaper: the best reachable speed-up is 1.00×.")
    smallest = apply_plan(original, Plan(steps=steps), example)
    cost = meter.count(smallest) if goal.max_macs else meter.time_draft(smallest, precision)
    if goal.share_of(cost.original) >= 1:
        raise UserError(f"The model meets that goal as it is, at {_amount(goal, cost.original)}. Ask for less.")
    if cost.at_most > goal.share_of(cost.original):
        raise _out_of_reach(goal, cost)


@dataclass
class Search:
    subject: Subject
    goal: Goal
    meter: Meter
    journal: Journal
    precision: str | None = None  # by default fp32 for a goal of speed, and chosen within a budget of points
    exact_epochs: bool = False  # for a goal of speed: train once, for all of the subject's epochs
    trials: list[Trial] = field(default_factory=list)  # the original first, then the latest of each plan

    @cached_property
    def _survey(self) -> Survey:
        return Survey(self.subject.original, self.subject.images(), self.subject.damage)

    def _forecasts(self, precision: str) -> list[Forecast]:
        def survey() -> list[Forecast]:
            say("Judging each change that could be made")
            if self.goal.max_macs:
                return self._survey.forecasts(costs.CostModel.fitted(self._survey.graph, costs.MACS))
            prices = (costs.NATIVE if self.meter.runtime == "native" else costs.OTHER_RUNTIMES)[precision]
            profile = self.meter.profile(precision)
            return self._survey.forecasts(costs.CostModel.fitted(self._survey.graph, prices, profile))

        return self.journal.fact(f"forecasts-{'macs' if self.goal.max_macs else precision}", list[Forecast], survey)

    def _judge(self, name: str, model: nn.Module, precision: str) -> Judgement:
        def judge() -> Judgement:
            return self.subject.judge(model, self.meter.compiled(model, precision) if precision == "int8" else None)

        return self.journal.fact(f"{name}-{precision}-judgement", Judgement, judge)

    def _round_ends(self) -> list[int]:
        most = self.subject.epochs
        if most is None or (self.exact_epochs and self.goal.max_loss is None):
            return [most or 1]
        return sorted({math.ceil(most * end) for end in ROUND_ENDS})

    def _trained(self, model: nn.Module, name: str, title: str, epochs: int, round_number: int) -> nn.Module:
        self.subject.train(model, epochs, round_number, title, self.journal.path / f"{name}.checkpoint")
        return model

    def _built(self, steps: list[Step], parent: Trial | None) -> nn.Module:
        if parent is None:
            return self._survey.build(steps, self._survey.images)
        model = self.model_of(parent)
        update_card(model, methods=card_of(self.subject.original).methods)  # its steps and these are one plan
        return apply_plan(model, Plan(steps=steps[len(parent.steps) :]), example_for(model))

    def _rounds(self, steps: list[Step], precision: str, parent: Trial | None = None) -> Iterator[Trial]:
        """Train a plan for as long as the caller asks for more, and it pays. It may go on from a trained `parent`."""
        place, done, divergences = len(self.trials), 0, list[float]()
        title = f"Plan {sum(bool(trial.steps) for trial in self.trials) + 1}"
        say(f"{title}: {summary(steps)}")
        model = self.journal.made_once(_digest(steps), partial(self._built, steps, parent))
        for number, planned in enumerate(self._round_ends()):
            epochs = end_of_round(planned, done, divergences)
            name = f"{_digest(steps)}-{done}-{epochs}"
            model = self.journal.model(name, partial(self._trained, model, name, title, epochs - done, number))
            judgement, done = self._judge(name, model, precision), epochs
            timing = partial(self.meter.time, model, precision)
            cost = self.journal.fact(f"{_digest(steps)}-{precision}-ms", Cost, timing)
            total = done + (parent.epochs if parent else 0)
            trial = Trial(
                steps=steps, epochs=total, precision=precision, judgement=judgement, cost=cost, stored_as=name
            )
            self.trials[place:] = [trial]
            scores = f"val {self.subject.metric} {judgement.score:.1f}"
            scores += f", divergence {judgement.divergence:.3f}" if judgement.divergence else ""
            say(f"{title}: {cost.amount:.3g} ms ({1 / cost.share:.2f}×), {scores}")
            yield trial
            if divergences and judgement.divergence > PAYS * divergences[-1]:
                return
            divergences.append(judgement.divergence)

    def _original(self, precision: str) -> Trial:
        """Its cost is against its own in fp32."""
        original = self.subject.original
        cost = self.journal.fact(
            f"original-{precision}-ms", Cost, partial(self.meter.time, original, precision, "fp32")
        )
        if precision == "fp32":
            cost = Cost(share=1, at_most=1, original=cost.original)
        judgement = self._judge("original", original, precision)
        return Trial(steps=[], epochs=0, precision=precision, judgement=judgement, cost=cost)

    def _draft_cost(self, steps: list[Step], precision: str) -> Cost:
        def measure() -> Cost:
            model = self._survey.build(steps)
            return self.meter.count(model) if self.goal.max_macs else self.meter.time_draft(model, precision)

        return self.journal.fact(f"{_digest(steps)}-{'macs' if self.goal.max_macs else precision}", Cost, measure)

    def _fast_enough(self, precision: str, baseline: float) -> Forecast:
        """The least damaging plan that is seen to meet the goal. Each timing corrects the forecasts."""
        left, correction = self._forecasts(precision), 1.0
        allowed, best, cost = self.goal.share_of(baseline), None, Cost(share=1, at_most=1, original=baseline)
        for attempt in range(len(left)):
            if not left or (best and attempt >= TIMED_PLANS):
                break
            aim = allowed * (1 - AIM_BEYOND * (1 if best else 1 + attempt))
            place = next((place for place, each in enumerate(left) if each.share * correction <= aim), len(left) - 1)
            cost = self._draft_cost(left[place].steps, precision)
            say(f"{1 / cost.share:.2f}× ({_amount(self.goal, cost.amount)}) with {summary(left[place].steps)}")
            correction = cost.at_most / left[place].share
            if cost.at_most > allowed:
                left = left[place + 1 :]
                continue
            best, left = left[place], left[:place]
            if cost.at_most >= allowed * (1 - CLOSE):
                break
        if best is None:
            raise _out_of_reach(self.goal, cost)
        return best

    def _for_speed(self) -> Trial:
        precision = self.precision or "fp32"
        self.trials += [self._original(each) for each in dict.fromkeys(("fp32", precision))]
        baseline = (
            self.meter.count(self.subject.original).original if self.goal.max_macs else self.trials[-1].cost.amount
        )
        *_, last = self._rounds(self._fast_enough(precision, baseline).steps, precision)
        return last

    def _int8_original(self) -> Trial | None:
        if self.precision == "fp32" or "int8" not in RUNTIMES[self.meter.runtime].precisions:
            return None
        try:
            return self._original("int8")
        except UserError as error:
            if self.precision:
                raise
            say(f"Leaving out int8: {error}")
            return None

    def _climb(self, allowance: Allowance, precision: str) -> Iterator[Trial]:
        """Every trained model that was within the budget when it was judged."""
        round_gains = task_of(self.subject.original).round_gains
        climb = Climb(self._forecasts(precision), allowance, self._round_ends(), round_gains)
        while forecast := climb.next_plan():
            for trial in self._rounds(forecast.steps, precision):
                if not climb.needs_more(trial):
                    break
            climb.finish(forecast, trial)
            if allowance.admits(trial.judgement):
                yield trial

    def _smaller_inputs(self, parent: Trial, allowance: Allowance, precision: str) -> Iterator[Trial]:
        """`parent` at each size that only training can judge, until one is not within the budget."""
        for step in self.subject.sizes_to_train():
            for number, trial in enumerate(self._rounds([*parent.steps, step], precision, parent)):
                is_hopeless = number >= AIMED_ROUND and allowance.rules_out(trial.judgement)
                if is_hopeless or allowance.admits(trial.judgement):
                    break
            if not allowance.admits(trial.judgement):
                return
            yield trial

    def _for_accuracy(self, max_loss: float) -> Trial:
        self.trials.append(original := self._original("fp32"))
        allowance = Allowance(original.judgement, max_loss, growth=task_of(self.subject.original).loss_growth)
        precision = self.precision or "fp32"
        within = [(1.0, original)]  # each with its share of the original's time in fp32
        if int8 := self._int8_original():
            self.trials.append(int8)
            scores = f"val {self.subject.metric} {int8.judgement.score:.1f} for {original.judgement.score:.1f}"
            say(f"In int8 the original is {1 / int8.cost.share:.2f}× as fast, with {scores}")
            if int8.cost.share < WORTH_TRYING and not allowance.rules_out(int8.judgement):
                precision = "int8"
        scale = int8.cost.share if int8 and precision == "int8" else 1.0
        trained = list(self._climb(allowance, precision))
        fastest = min(trained, key=lambda trial: trial.cost.share, default=original)
        by_score_alone = Allowance(original.judgement, max_loss)
        trained += self._smaller_inputs(fastest, by_score_alone, precision)
        within += [(scale * trial.cost.share, trial) for trial in trained]
        if int8 and allowance.admits(int8.judgement):
            within.append((int8.cost.share, int8))
        return min(within, key=lambda pair: pair[0])[1]

    def run(self) -> Trial:
        """The chosen one of `trials`."""
        return self._for_speed() if self.goal.max_loss is None else self._for_accuracy(self.goal.max_loss)

    def model_of(self, trial: Trial) -> nn.Module:
        """Its card records the precision and runtime that it was chosen for."""
        model = self.journal.load(trial.stored_as) if trial.stored_as else float_copy(self.subject.original)
        names = card_of(self.subject.original).class_names
        update_card(model, precision=trial.precision, runtime=self.meter.runtime, class_names=names)
        return model
