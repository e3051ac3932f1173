"""Scores a release and its baseline, and stores the verdict.

Stored verdicts and scores are reused wherever they still apply. Only new scores need torch.
"""

import contextlib
import logging

from weightship.checkpoints.distances import tensor_distances
from weightship.checkpoints.inputs import Inputs
from weightship.errors import CheckFailed, Error, InputError, first_line
from weightship.evaluation.base_model import NoBase, base_digest, find_base
from weightship.evaluation.best_release import with_best_release
from weightship.evaluation.candidates import Candidate
from weightship.evaluation.command import score_by_command
from weightship.evaluation.eval_set import EvalSet
from weightship.evaluation.metric_choice import check_most_records_scored, compare_on_dataset
from weightship.metrics.metric import UnfitError
from weightship.metrics.paired_comparison import compare_scores
from weightship.recipe.privacy import public_location
from weightship.recipe.settings import Recipe
from weightship.recipe.variables import hide_values, hiding_values_in_errors, variables_in
from weightship.release.evaluation import (
    METHOD,
    Evaluation,
    ScoreComparison,
    StoppingComparison,
    format_score,
)
from weightship.release.scores import (
    SUMMARY,
    VERDICT,
    Sample,
    Scorecard,
    Summary,
    Verdict,
    verdict_name_against,
)

_log = logging.getLogger(__name__)


def judge(
    recipe: Recipe, inputs: Inputs, eval_set: EvalSet, release: Candidate, served: Candidate | None
) -> Evaluation:
    """Returns the release's evaluation against its baseline, and stores it beside the release.

    The baseline is the release in service, or else the base model, if that can be scored. A stored
    verdict on the same eval set is reused if it had the same baseline and scoring method, or if the
    release is already in service. The recipe's present `max_regression` always applies.

    Args:
        release: The release to judge, staged or published.
        served: The release in service, if any. If that is `release` itself, there is no baseline.
    """
    assert release.score_folder and release.manifest
    is_live = served is not None and served.id == release.id
    stored = release.score_folder.read(VERDICT, Verdict)
    is_same_eval_set = stored and stored.evaluation.eval_set_digest == eval_set.digest
    previous = stored.evaluation if stored and is_same_eval_set else None
    # Without a `latest`, a release is in service once it is published.
    is_settled = is_live or (not recipe.latest and release.manifest.created is not None)
    if stored and previous and is_settled:
        verdict = stored
    else:
        baseline = None if is_live else served or find_base(recipe, inputs, release)
        if stored and previous and _is_current(previous, baseline):
            verdict = stored
        else:
            with hiding_values_in_errors(eval_set.variables):
                verdict = _make_verdict(recipe, inputs, eval_set, release, baseline)

    limit = eval_set.settings.max_regression
    evaluation = verdict.evaluation.model_copy(update={"max_regression": limit})
    would_replace_served = served is not None and not is_live and evaluation.against == served.id
    if served and would_replace_served:
        # A stored verdict needs this too, since a promotion by hand changes which release is best.
        evaluation = with_best_release(evaluation, recipe, eval_set, served)
    if stored is None or evaluation != stored.evaluation:
        if evaluation.against and would_replace_served:
            release.score_folder.write(
                verdict_name_against(evaluation.against), Verdict(evaluation=evaluation)
            )
        release.score_folder.write(VERDICT, verdict.model_copy(update={"evaluation": evaluation}))
    return evaluation


def _is_current(previous: Evaluation, baseline: Candidate | NoBase | None) -> bool:
    """Tells whether a stored evaluation was made against this baseline, by the present rules."""
    if isinstance(baseline, Candidate):
        is_same = (previous.against, previous.base) == (baseline.id, _base_digest_of(baseline))
    else:
        # A release that its base held back must not get through while the Hub is down.
        may_have_base = baseline is not None and baseline.is_out_of_reach
        is_same = previous.against is None and (previous.base is None or may_have_base)
    return is_same and previous.method == METHOD


def _base_digest_of(baseline: Candidate | NoBase | None) -> str | None:
    """Returns the digest of a baseline that is a base model, and otherwise None."""
    return base_digest(baseline.base) if isinstance(baseline, Candidate) and baseline.base else None


def _make_verdict(
    recipe: Recipe,
    inputs: Inputs,
    eval_set: EvalSet,
    release: Candidate,
    found: Candidate | NoBase | None,
) -> Verdict:
    """Scores `release` and its baseline on the eval set, and returns how they compare.

    The verdict also has both models' answers to the sample prompts, and how far each tensor is from
    the baseline's. Each release's scores are also stored beside it.

    Args:
        found: The baseline, or why there is none. None if the release is itself in service. A base
            model that cannot be scored on the data is dropped, with a note.
    """
    is_live = found is None
    own = _score_candidate(recipe, inputs, eval_set, release, is_baseline=is_live)
    baseline = found if isinstance(found, Candidate) else None
    scored = _score_baseline(recipe, inputs, eval_set, baseline, own) if baseline else found
    theirs = scored if isinstance(scored, list) else None
    notes = [scored.note] if isinstance(scored, NoBase) else []
    baseline = baseline if theirs else None
    comparisons, stopping = _compare_scorecards(eval_set, own, theirs)
    notes += _uncompared_scores(own[0], comparisons)
    # With a baseline, the records that the release cannot take hold it back instead.
    if eval_set.dataset_key and not (baseline or is_live):
        check_most_records_scored(own[0], release.label)
    # If the release in service never stops either, its server must stop it in another way.
    may_never_stop = is_live or bool(baseline and baseline.id and theirs and theirs[0].never_stops)
    if stopping and own[0].never_stops and not may_never_stop:
        stopping = stopping.model_copy(update={"never_stops": True})
    evaluation = Evaluation(
        eval_set_digest=eval_set.digest,
        dataset=public_location(eval_set.dataset.label, recipe) if eval_set.dataset else None,
        max_regression=eval_set.settings.max_regression,
        against=baseline.id if baseline else None,
        baseline_name=baseline.name if baseline else None,
        base=_base_digest_of(found),
        comparisons=comparisons,
        stopping=stopping,
        notes=(*(note for card in own for note in card.notes), *notes),
        method=METHOD,
    )
    baseline_answers = theirs[0].answers if theirs else {}
    samples = tuple(
        Sample(prompt=prompt, answer=answer, baseline_answer=baseline_answers.get(prompt))
        for prompt, answer in own[0].answers.items()
    )
    changes = {}
    with contextlib.suppress(InputError):  # A Core ML bundle has no tensors to read.
        changes = tensor_distances(baseline.open(), release.open()) if baseline else {}
    return Verdict(evaluation=evaluation, samples=samples, changes=changes)


def _compare_scorecards(
    eval_set: EvalSet, own: list[Scorecard], theirs: list[Scorecard] | None
) -> tuple[tuple[ScoreComparison, ...], StoppingComparison | None]:
    """Compares the release's scorecards, `own`, with the baseline's, `theirs`, if there are any.

    Returns a comparison for each score, and separately the comparison of the chance of stopping at
    the end of a response, or None if that was not measured. Each records the digest of the data
    that it is on. In both lists of scorecards, that of `evaluate.dataset` comes first and that of
    `evaluate.command` last.
    """
    comparisons: list[ScoreComparison] = []
    stopping = None
    if eval_set.dataset_key:
        found, stopping = compare_on_dataset(own[0], theirs[0] if theirs else None)
        source = {"data": eval_set.dataset_digest}
        comparisons += [each.model_copy(update=source) for each in found]
        stopping = stopping and stopping.model_copy(update=source)
    if eval_set.command_key:
        found = compare_scores(own[-1].scores, theirs[-1].scores if theirs else None)
        comparisons += [each.model_copy(update={"data": eval_set.command_digest}) for each in found]
    return tuple(comparisons), stopping


def _uncompared_scores(own: Scorecard, comparisons: tuple[ScoreComparison, ...]) -> list[str]:
    """Returns a note with those of the release's scores that the baseline lacks, or no note."""
    compared = {each.metric for each in comparisons}
    figures = "; ".join(
        f"{name} {format_score(score.value)}"
        for name, score in own.scores.items()
        if name not in compared
    )
    return [f"The baseline has no score to compare with: {figures}."] if figures else []


def _score_baseline(
    recipe: Recipe, inputs: Inputs, eval_set: EvalSet, baseline: Candidate, own: list[Scorecard]
) -> list[Scorecard] | NoBase:
    """Scores `baseline`, and returns its scorecards. A release's are also stored beside it.

    A base model is given up if it does not suit the data, or cannot be compared with `own`, the
    release's scorecards. One that only the card names is given up after any error. Any other
    InputError or CheckFailed is raised with a hint on how to skip the gate.
    """
    try:
        cards = _score_candidate(recipe, inputs, eval_set, baseline, is_baseline=True)
        if eval_set.dataset_key:
            check_most_records_scored(cards[0], baseline.label)
        if baseline.base:
            _compare_scorecards(eval_set, own, cards)
        return cards
    except Error as error:
        if baseline.is_from_card or (baseline.base and isinstance(error, UnfitError)):
            _log.info("%s", hide_values(first_line(error), eval_set.variables))
            return NoBase(f"the base `{baseline.name}` cannot be scored on this data")
        if not isinstance(error, InputError | CheckFailed):
            raise
        raise type(error)(
            f"{error}\nWith no comparison, nothing is promoted. To do without one, run with "
            "--set evaluate= --promote."
        ) from error


def _score_candidate(
    recipe: Recipe, inputs: Inputs, eval_set: EvalSet, candidate: Candidate, *, is_baseline: bool
) -> list[Scorecard]:
    """Scores one model, and returns a scorecard for `evaluate.dataset`, then one for its command.

    Either is left out if the recipe lacks it. A stored scorecard of the dataset is reused, but the
    command always runs. If the model is a release, the scores' values are also stored beside it.
    """
    cards = []
    if eval_set.dataset_key:
        cards.append(
            _dataset_scorecard(recipe, inputs, eval_set, candidate, is_baseline=is_baseline)
        )
    if eval_set.command_key:
        # Never reused: a command may read anything, so only runs side by side are comparable.
        _log.info("Scoring %s", candidate.label)
        # The command inherits the environment, and so may echo any variable of the recipe.
        variables = variables_in(recipe.written)
        with candidate.as_local_folder() as folder:
            card = score_by_command(
                eval_set.settings, recipe.folder, folder, candidate.label, variables
            )
        candidate.check_not_replaced()
        cards.append(card)
    if candidate.score_folder:
        values = {name: score.value for card in cards for name, score in card.scores.items()}
        candidate.score_folder.write(
            SUMMARY, Summary(eval_set_digest=eval_set.digest, values=values)
        )
    return cards


def _dataset_scorecard(
    recipe: Recipe, inputs: Inputs, eval_set: EvalSet, candidate: Candidate, *, is_baseline: bool
) -> Scorecard:
    """Returns a model's scorecard on the held-out dataset: the stored one, or else a new one.

    In a new scorecard's sample prompts and answers, `${NAME}` replaces the value of each
    environment variable that the recipe's `evaluate` uses. If the model is a release, the new
    scorecard is then stored for later runs.
    """
    assert eval_set.dataset_key is not None
    stored = candidate.score_folder and candidate.score_folder.read(eval_set.dataset_key, Scorecard)
    if stored and stored.method == METHOD:
        _log.info("Reusing the scores of %s", candidate.label)
        return stored
    from weightship.evaluation.dataset_scoring import score_on_dataset

    _log.info("Scoring %s", candidate.label)
    card = score_on_dataset(recipe, inputs, eval_set, candidate, is_baseline=is_baseline)
    answers = {
        hide_values(prompt, eval_set.variables): hide_values(answer, eval_set.variables)
        for prompt, answer in card.answers.items()
    }
    card = card.model_copy(update={"answers": answers})
    candidate.check_not_replaced()
    if candidate.score_folder:
        candidate.score_folder.write(eval_set.dataset_key, card)
    return card
