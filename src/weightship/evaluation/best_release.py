"""Finds the best release that has been live on the same data.

The allowed regression is measured from that release, and not from the baseline, so that small
regressions do not add up. Each evaluation records the best release so far, and the evaluation by
which a release went live stays with that release. So the live release knows the best score, even
after `keep` has deleted the release that earned it.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from weightship.evaluation.candidates import Candidate, published_candidate
from weightship.evaluation.eval_set import EvalSet
from weightship.metrics.loss.comparison import BITS_PER_BYTE, LOSS
from weightship.recipe.settings import Recipe
from weightship.release.destinations.lookup import history_at, releases_around
from weightship.release.evaluation import BestRelease, Evaluation, ScoreComparison
from weightship.release.output import latest_link
from weightship.release.promotion.history import lasting_moves
from weightship.release.scores import VERDICT, Verdict, verdict_name_against

ComparisonT = TypeVar("ComparisonT", bound=ScoreComparison)


@dataclass(frozen=True)
class _PastPromotion:
    """A release that has been live, and how it got there.

    Attributes:
        evaluation: The evaluation by which the gate chose the release. If a person chose it, any
            evaluation of it that is on record.
        is_by_gate: False if a person chose the release, or if it replaced no other. The search for
            the best release goes no further back than such a promotion.
    """

    release: Candidate
    evaluation: Evaluation
    is_by_gate: bool


def with_best_release(
    evaluation: Evaluation, recipe: Recipe, eval_set: EvalSet, served: Candidate
) -> Evaluation:
    """Returns `evaluation` with each score's `best` set to the best release that has been live.

    The recipe's `max_regression` is measured from that release, so that small regressions do not
    add up. `served` is the release in service, and must be the evaluation's baseline. A score's
    `best` becomes None if no earlier release did better than `served`.
    """
    # Each score is searched for from the latest promotion back. The stored verdicts are still
    # read only once, and only as far back as needed.
    searches = iter(itertools.tee(_past_promotions(recipe, served), len(evaluation.scores)))
    dataset_scores = {s.metric: s for s in evaluation.scores if s.data == eval_set.dataset_digest}

    def with_best(score: ComparisonT) -> ComparisonT:
        """Returns `score` with `best` set to the earlier release that led on it, or to None."""
        is_built_in = score.data == eval_set.dataset_digest
        # Loss does not compare across vocabularies, so its best follows from bits per byte.
        guide = dataset_scores[BITS_PER_BYTE] if is_built_in and score.metric == LOSS else score
        best = _find_best(guide, evaluation.eval_set_digest, next(searches), may_skip=is_built_in)
        return score.model_copy(
            update={"best": best and _rescale(best, guide.baseline, score.baseline)}
        )

    comparisons = tuple(map(with_best, evaluation.comparisons))
    stopping = evaluation.stopping and with_best(evaluation.stopping)
    return evaluation.model_copy(update={"comparisons": comparisons, "stopping": stopping})


def _find_best(
    score: ScoreComparison,
    eval_set_digest: str,
    promotions: Iterable[_PastPromotion],
    *,
    may_skip: bool,
) -> BestRelease | None:
    """Searches past promotions for the release that did best on one score.

    Returns None if no earlier release beats the one in service.

    Args:
        score: The new release's comparison with the release in service.
        eval_set_digest: Recognises the same data in old records, which have no digest for each
            score.
        promotions: The promotion of the release in service, and then the earlier ones.
        may_skip: Whether to go on past promotions that were judged on other data. It is False for
            the scores of `evaluate.command`, which may read anything: those are comparable only
            while each release was scored in the same run as the one that it replaced.
    """
    candidates: list[BestRelease] = []
    # What the release that the search has reached would score now.
    present_value = score.baseline
    for promotion in promotions:
        release, evaluation = promotion.release, promotion.evaluation
        past = _matching_score(score, eval_set_digest, evaluation)
        if past is None:
            if not may_skip:
                break
            present_value = None  # The chain of comparisons is broken, so nothing more is scaled.
            continue
        assert release.id is not None
        own = BestRelease(release=release.id, checkpoint=release.name, value=past.value)
        candidates.append(_rescale(own, past.value, present_value))
        if not promotion.is_by_gate:
            break
        assert evaluation.against and evaluation.baseline_name is not None
        assert past.baseline is not None
        replaced = BestRelease(
            release=evaluation.against, checkpoint=evaluation.baseline_name, value=past.baseline
        )
        candidates += [
            _rescale(each, past.value, present_value) for each in (replaced, past.best) if each
        ]
        if past.data:  # Earlier versions recorded neither the data nor the best.
            break
        present_value = candidates[-1].value
    sign = 1 if score.better == "lower" else -1
    best = min(candidates, key=lambda each: sign * each.value, default=None)
    return best if best and score.is_baseline_behind(best) else None


def _matching_score(
    score: ScoreComparison, eval_set_digest: str, earlier: Evaluation
) -> ScoreComparison | None:
    """Returns the score in `earlier` that has the metric and the data of `score`, or None.

    An old record has no digest of each score's data. Its data counts as the same if its whole eval
    set has `eval_set_digest`.
    """
    for past in earlier.scores:
        is_same_data = (
            past.data == score.data if past.data else earlier.eval_set_digest == eval_set_digest
        )
        if is_same_data and (past.metric, past.better) == (score.metric, score.better):
            return past
    return None


def _rescale(best: BestRelease, then: float | None, now: float | None) -> BestRelease:
    """Returns `best` with its score multiplied by `now / then`, to make it comparable today.

    `then` and `now` are a past and a present score of one release. They differ if that release is
    now compared on other records or text, or by a noisy command. If they differ in sign or one is
    zero, `now - then` is added instead. If either is None, `best` is returned as it is.
    """
    if then is None or now is None or then == now:
        return best
    value = best.value * now / then if then * now > 0 else best.value + now - then
    return best.model_copy(update={"value": value})


def _past_promotions(recipe: Recipe, served: Candidate) -> Iterator[_PastPromotion]:
    """Yields how the release in service, `served`, went live, and then how earlier ones did.

    It reads the history of the recipe's `latest`, newest first. If `latest` does not point at
    `served`, no earlier release is yielded. It ends after a promotion that the gate did not decide,
    such as a person's, or where a release or its evaluation is gone.
    """
    link = latest_link(recipe)
    history = lasting_moves(history_at(link)) if link else ()
    if not history or history[-1].id != served.id:
        # No link serves this release, which `overwrite` is about to replace. The evaluation
        # that let it in is the one in its manifest.
        evaluation = served.manifest and served.manifest.evaluation
        if evaluation and not evaluation.is_damaged:
            yield _PastPromotion(served, evaluation, is_by_gate=evaluation.against is not None)
        return

    @functools.cache
    def others() -> dict[str, Candidate]:
        """Returns the releases that are published at the recipe's output, by id."""
        found = releases_around(recipe.output).items()
        return {
            manifest.id: published_candidate(location, manifest) for location, manifest in found
        }

    for number, move in reversed(list(enumerate(history))):
        release = served if move.id == served.id else others().get(move.id)
        before = history[number - 1].id if number and not move.is_by_a_person else None
        promotion = _read_promotion(release, before) if release else None
        if promotion is None:
            return
        yield promotion
        if not promotion.is_by_gate:
            return


def _read_promotion(release: Candidate, predecessor_id: str | None) -> _PastPromotion | None:
    """Finds the stored evaluation with which `release` went live, and whether the gate chose it.

    If the gate did not choose it, any evaluation of it may be returned. Returns None if the release
    has no undamaged evaluation.

    Args:
        predecessor_id: The release that it replaced. None if it was the first, or if a person
            promoted it.
    """
    assert release.score_folder and release.manifest
    names = [*([verdict_name_against(predecessor_id)] if predecessor_id else []), VERDICT]
    verdicts = filter(None, (release.score_folder.read(name, Verdict) for name in names))
    found = [*(verdict.evaluation for verdict in verdicts), release.manifest.evaluation]
    evaluations = [each for each in found if each and not each.is_damaged]
    for evaluation in evaluations:
        if predecessor_id and evaluation.against == predecessor_id:
            # If it went live although it was held, a person skipped the gate.
            return _PastPromotion(release, evaluation, is_by_gate=not evaluation.is_worse)
    return _PastPromotion(release, evaluations[0], is_by_gate=False) if evaluations else None
