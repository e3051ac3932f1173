"""Finds the best release that has been live on the same data. The allowance is measured from it.

Each evaluation records the best so far, and the evaluation by which a release went live stays with
that release. So the live release knows the best score, even after `keep` has deleted its holder.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from weightship.evaluation.candidates import Candidate, published
from weightship.evaluation.eval_set import EvalSet
from weightship.evaluation.metrics.loss.comparison import BITS_PER_BYTE, LOSS
from weightship.recipe.model import Recipe
from weightship.release.destinations.latest import history_at
from weightship.release.destinations.published import releases_around
from weightship.release.evaluation import Best, Comparison, Evaluation
from weightship.release.output import latest_link
from weightship.release.scores import VERDICT, Verdict, verdict_against

Kind = TypeVar("Kind", bound=Comparison)


@dataclass(frozen=True)
class _Promotion:
    """A release that has been live. If the gate chose it, that was by `evaluation`."""

    release: Candidate
    evaluation: Evaluation
    is_by_the_gate: bool


def measured_from_the_best(
    evaluation: Evaluation, recipe: Recipe, exam: EvalSet, served: Candidate
) -> Evaluation:
    """Returns the evaluation with the best earlier score, wherever that beats the served one."""
    # Each score searches from the start, but the records are read once, and only as far as needed.
    searches = iter(itertools.tee(_promotions(recipe, served), len(evaluation.scores)))
    of_the_dataset = {s.metric: s for s in evaluation.scores if s.data == exam.dataset_digest}

    def with_best(score: Kind) -> Kind:
        is_built_in = score.data == exam.dataset_digest
        # Loss does not compare across vocabularies, so its best follows from bits per byte.
        guide = of_the_dataset[BITS_PER_BYTE] if is_built_in and score.metric == LOSS else score
        best = _best(guide, evaluation.exam, next(searches), may_skip=is_built_in)
        return score.model_copy(update={"best": best and _scaled(best, guide.rival, score.rival)})

    comparisons = tuple(map(with_best, evaluation.comparisons))
    stopping = evaluation.stopping and with_best(evaluation.stopping)
    return evaluation.model_copy(update={"comparisons": comparisons, "stopping": stopping})


def _best(
    now: Comparison, exam: str, promotions: Iterable[_Promotion], *, may_skip: bool
) -> Best | None:
    """Searches back from the served release. Returns None if no earlier release beat it.

    Args:
        may_skip: Goes on past promotions on other data. A command may read anything, so its scores
            count only through an unbroken chain of runs side by side.
    """
    candidates: list[Best] = []
    today = now.rival  # Of the release that the search has come to. None once the chain is broken.
    for promotion in promotions:
        release, evaluation = promotion.release, promotion.evaluation
        then = _same_score(now, exam, evaluation)
        if then is None:
            if not may_skip:
                break
            today = None
            continue
        assert release.id is not None
        own = Best(release=release.id, checkpoint=release.name, value=then.value)
        candidates.append(_scaled(own, then.value, today))
        if not promotion.is_by_the_gate:
            break
        assert evaluation.against and evaluation.rival is not None and then.rival is not None
        replaced = Best(release=evaluation.against, checkpoint=evaluation.rival, value=then.rival)
        candidates += [_scaled(each, then.value, today) for each in (replaced, then.best) if each]
        if then.data:  # Earlier versions recorded neither the data nor the best.
            break
        today = candidates[-1].value
    sign = 1 if now.better == "lower" else -1
    best = min(candidates, key=lambda each: sign * each.value, default=None)
    return best if best and now.rival_is_behind(best) else None


def _same_score(now: Comparison, exam: str, earlier: Evaluation) -> Comparison | None:
    for then in earlier.scores:
        is_same_data = then.data == now.data if then.data else earlier.exam == exam
        if is_same_data and (then.metric, then.better) == (now.metric, now.better):
            return then
    return None


def _scaled(best: Best, then: float | None, now: float | None) -> Best:
    """Moves the best score along with that of a release which scored `then`, and scores `now`.

    The two differ if the release is compared on other records or text, or by a noisy command.
    """
    if then is None or now is None or then == now:
        return best
    value = best.value * now / then if then * now > 0 else best.value + now - then
    return best.model_copy(update={"value": value})


def _promotions(recipe: Recipe, served: Candidate) -> Iterator[_Promotion]:
    """Yields the served release and those before it, back to one that the gate did not choose."""
    link = latest_link(recipe)
    history = history_at(link) if link else ()
    if not history or history[-1].id != served.id:
        # `overwrite` replaces it, and the evaluation that let it in is the one that it holds.
        evaluation = served.manifest and served.manifest.evaluation
        if evaluation and not evaluation.is_damaged:
            yield _Promotion(served, evaluation, is_by_the_gate=evaluation.against is not None)
        return

    @functools.cache
    def others() -> dict[str, Candidate]:
        found = releases_around(recipe.output).items()
        return {manifest.id: published(place, manifest) for place, manifest in found}

    for number, move in reversed(list(enumerate(history))):
        release = served if move.id == served.id else others().get(move.id)
        before = history[number - 1].id if number and not move.is_by_a_person else None
        promotion = _promotion(release, before) if release else None
        if promotion is None:
            return
        yield promotion
        if not promotion.is_by_the_gate:
            return


def _promotion(release: Candidate, before: str | None) -> _Promotion | None:
    assert release.records and release.manifest
    names = [*([verdict_against(before)] if before else []), VERDICT]
    verdicts = filter(None, (release.records.read(name, Verdict) for name in names))
    found = [*(verdict.evaluation for verdict in verdicts), release.manifest.evaluation]
    evaluations = [each for each in found if each and not each.is_damaged]
    for evaluation in evaluations:
        if before and evaluation.against == before:
            # If it went live although it was held, a person skipped the gate.
            return _Promotion(release, evaluation, is_by_the_gate=not evaluation.is_worse)
    return _Promotion(release, evaluations[0], is_by_the_gate=False) if evaluations else None
