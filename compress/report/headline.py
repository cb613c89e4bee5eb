"""What to ship: a choice that is made on val, and a statement of how it did on the held-out split."""

from collections.abc import Iterable
from dataclasses import dataclass

from compress.measure import statistics
from compress.measure.statistics import Difference
from compress.report.analysis import Analysis, Timed, fastest
from compress.report.table import counted, listed, number, points, ratio
from compress.store.results import Entry

ROUNDING = 1e-9  # so that a loss of exactly the limit is within it


@dataclass(frozen=True)
class Comparison:
    """An artefact against an uncompressed model, on the held-out split."""

    score: float
    reference: str
    reference_score: float
    change: Difference


def comparisons(analysis: Analysis, timed: Timed) -> list[Comparison]:
    """With the reference, and then with any uncompressed model that turns out better than val made it look."""
    own, found = analysis.artefact_score(timed), dict[str, Comparison]()
    for entry in (analysis.reference, analysis.best_uncompressed(to_choose=False)):
        theirs = analysis.model_score(entry) if entry else None
        if own and entry and theirs and all(theirs.value > other.reference_score for other in found.values()):
            found[entry.name] = Comparison(own.value, entry.name, theirs.value, statistics.change(theirs, own))
    return list(found.values())


def fastest_within(
    analysis: Analysis, max_loss: float, among: Iterable[Timed] | None = None, *, allow_for_noise: bool = True
) -> Timed | None:
    """By default among all runtimes and precisions. Without scores, the fastest of all.

    The fastest of many to pass on a small split has often passed by luck, so a loss on val must stay within the limit
    with one standard error added.
    """
    reference = analysis.model_score(analysis.reference, to_choose=True) if analysis.reference else None

    def qualifies(timed: Timed) -> bool:
        if analysis.is_broken(timed):
            return False
        if reference is None:
            return True
        if (own := analysis.artefact_score(timed, to_choose=True)) is None:
            return False
        allowance = statistics.standard_error(reference, own) if analysis.has_val and allow_for_noise else 0
        return reference.value - own.value + allowance <= max_loss + ROUNDING

    return fastest(filter(qualifies, analysis.timed.values() if among is None else among))


def is_confirmed(analysis: Analysis, timed: Timed, max_loss: float) -> bool | None:
    """None if no images were kept apart from the choice."""
    found = comparisons(analysis, timed)
    if not found or not analysis.has_val or analysis.split == "val":
        return None
    return -found[-1].change.value <= max_loss + ROUNDING


def _accuracy(analysis: Analysis, timed: Timed) -> list[str]:
    sentences: list[str] = []
    for each in comparisons(analysis, timed):
        change = points(each.change).text
        if not sentences:
            scores = f"{each.score:.1f}"
            if each.reference != timed.timing.model or each.change.value:
                scores += f" against {each.reference}'s {each.reference_score:.1f}, a change of {change}"
            whose = "Its first seed's" if len(analysis.by_name[timed.timing.model].runs) > 1 else "Its"
            sentences.append(f"{whose} {analysis.metric_title} on {analysis.split} is {scores}.")
        else:
            better = f"{each.reference}, which scores {each.reference_score:.1f} on {analysis.split}"
            sentences.append(f"Against {better}, the change is {change}.")
    return sentences


def _confirmation(analysis: Analysis, timed: Timed, max_loss: float) -> str:
    if not analysis.has_val:
        return f"This result has no val scores, so the choice was made on {analysis.split}, and is unconfirmed."
    if analysis.split == "val":
        return "The data has no test split, so the choice was made on those same images, and is unconfirmed."
    change = comparisons(analysis, timed)[-1].change
    if not is_confirmed(analysis, timed, max_loss):
        return f"Test does not confirm the choice: it loses more than {counted(max_loss, 'point')} there."
    doubt = f", though the interval allows a loss of {-change.low:.1f}" if -change.low > max_loss else ""
    return f"Test confirms the choice{doubt}."


def _gain(analysis: Analysis, timed: Timed, kind: str) -> list[str]:
    references = analysis.references(timed)[kind]
    best, speedup = fastest(references), analysis.gains_of(timed)[kind]
    if best is None or speedup is None:
        return []
    score = analysis.artefact_score(best)
    facts = f"{number(best.ms).text} ms" + (f", {analysis.metric_title} {score.value:.1f}" if score else "")
    runtimes = list(dict.fromkeys(each.timing.runtime for each in references))
    among = f", the fastest of {listed(runtimes)}" if len(runtimes) > 1 else ""
    return [f"{kind.capitalize()} gain: {ratio(speedup).text} against {best.title} ({facts}){among}."]


def _near_miss(analysis: Analysis, chosen: Timed, max_loss: float) -> str:
    """A faster artefact that only the allowance for noise has ruled out."""
    other = fastest_within(analysis, max_loss, allow_for_noise=False)
    if other is None or other is chosen:
        return ""
    return f"{other.title} takes {number(other.ms).text} ms, but val is too small to show that it is within the limit."


def _most_accurate(analysis: Analysis) -> Timed | None:
    scores = ((timed, analysis.artefact_score(timed, to_choose=True)) for timed in analysis.timed.values())
    ranked = [(score.value, -timed.ms, timed) for timed, score in scores if score and not analysis.is_broken(timed)]
    return max(ranked, key=lambda each: each[:2])[2] if ranked else None


def answer(analysis: Analysis, max_loss: float) -> str:
    """What a reader came for."""
    timed, reference, opening = fastest_within(analysis, max_loss), analysis.reference, "Fastest"
    if reference:
        opening += f" within {counted(max_loss, 'point')} of {reference.name}'s {analysis.metric_title}"
        opening += " on val" if analysis.has_val else ""
    if timed is None:
        sentences = [f"{opening}: nothing that was timed."]
        if nearest := _most_accurate(analysis):
            sentences += [
                f"The nearest is {nearest.title}, at {number(nearest.ms).text} ms.",
                *_accuracy(analysis, nearest),
            ]
        if reference and not analysis.has_val:
            sentences.append("This result has no val scores.")
        return " ".join(sentences)
    sentences = [f"{opening}: {timed.title}, at {number(timed.ms).text} ms."]
    if reference:
        sentences += [*_accuracy(analysis, timed), _confirmation(analysis, timed, max_loss)]
    if total := _gain(analysis, timed, "total"):
        sentences += [*total, analysis.untimed_references(timed.timing.precision)]
    return " ".join(filter(None, [*sentences, _near_miss(analysis, timed, max_loss)]))


def outcome(analysis: Analysis, entry: Entry) -> list[str]:
    """What became of one changed model, at each precision."""
    paragraphs = []
    for precision in analysis.precisions:
        if timed := analysis.lead(entry, precision):
            sentences = [f"{timed.title} takes {number(timed.ms).text} ms.", *_accuracy(analysis, timed)]
            paragraphs.append(" ".join(sentences + _gain(analysis, timed, "method")))
        else:
            paragraphs.append(f"In {precision}, no runtime both runs {entry.name} and keeps its {analysis.quality}.")
    return paragraphs
