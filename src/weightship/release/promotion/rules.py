"""The rules of docs/promotion.md, as pure functions that hold for a disk and a store alike.

They say whether a run may promote a release, whether `overwrite` may replace one, which ones `keep`
may delete, and which state each is in. A reason is a clause that the caller puts into its note or
error.
"""

import itertools
from collections.abc import Collection, Sequence

from weightship.checkpoints.training.order import is_same_training, training_id
from weightship.recipe.publishing import Publishing
from weightship.release.evaluation import Evaluation
from weightship.release.manifest import Manifest, State
from weightship.release.promotion.history import (
    History,
    Move,
    MoveKind,
    fingerprints_of,
    ids_in,
    lasting_moves,
    reverted_ids,
)
from weightship.release.promotion.ordering import CheckpointComparison, newest_first
from weightship.release.proof import unproven_checks
from weightship.release.upgrades import base_id_from_path

# The state of a release, by the kind of the move that took `latest` away from it.
_STATES_AFTER: dict[MoveKind, State] = {"rollback": "rolled back", "reverted": "reverted"}


def reason_not_to_promote(
    recipe: Publishing, comparison: CheckpointComparison, history: History
) -> str | None:
    """Returns why a run may not move `latest` to its new release, or None if it may.

    The reason is a clause for a message, such as "the recipe requires approval". Others include an
    older or worse checkpoint, an export that was never checked in its runtime, and the release
    having been live before. The gate's verdict is left to the caller.

    Args:
        comparison: The new release, the live one, and how their checkpoints compare.
        history: The targets that `latest` has had, ending with the live release.
    """
    candidate, current = comparison.candidate, comparison.current
    if recipe.promote is False:
        return "this run was told not to promote"
    if recipe.is_trial:
        keys = ", ".join(recipe.tried_keys)
        return f"this run is a trial, since it overrides the recipe's {keys}"
    if candidate.id in reverted_ids(history):
        return "the rollout of this release failed before"
    history = lasting_moves(history)
    if unproven_checks(candidate):
        return "an export of this release was never run"
    if recipe.require_approval:
        return "the recipe requires approval (require_approval)"
    if reason := reason_against_checkpoint(comparison):
        return reason
    if current and not comparison.is_later:
        if comparison.merit is None:
            return f"it points at a later release, of `{current.origin.location}`"
        if history and history[-1].is_by_a_person:
            return f"a person put a later release in service, of `{current.origin.location}`"
    if not history or history[-1].id == candidate.id:
        return None
    history = _blocking_moves(history, comparison)
    # `latest` goes back only when a person says so.
    if candidate.id in ids_in(history):
        return "it was moved away from this release before"
    own = set(fingerprints_of(candidate))
    is_live_checkpoint = own & set(history[-1].fingerprints)
    if not is_live_checkpoint and any(own & set(move.fingerprints) for move in history):
        return "it was moved away from a release of this checkpoint before"
    return None


def reason_against_checkpoint(comparison: CheckpointComparison) -> str | None:
    """Returns why a new release's checkpoint may not replace the live one's, or None if it may.

    The reason is a clause for a message. A checkpoint that the training ranks higher always may.
    Any other may not if it ranks lower, is older, or is of doubtful age.
    """
    if comparison.merit == "better":
        return None
    if comparison.current is None:
        return comparison.doubt
    location = comparison.current.origin.location
    if comparison.merit == "worse" and comparison.is_ranked_by_scores:
        return f"it points at a better checkpoint, `{location}`"
    if comparison.merit == "worse":
        return (
            f"it points at `{location}`, the best checkpoint, on which training ended "
            "(set pick: best or pick: newest)"
        )
    if comparison.age == "older":
        return f"it points at a later release, of `{location}`"
    return comparison.doubt


def kind_of_promotion(comparison: CheckpointComparison) -> MoveKind:
    """Returns the `kind` to record in the history when a run moves `latest` to a new release.

    It is "first" if no release was live, "best" for a checkpoint that the training ranks higher,
    "changed" for another release of the same checkpoint, and otherwise "newer".
    """
    if comparison.current is None:
        return "first"
    if comparison.merit == "better":
        return "best"
    return "changed" if comparison.age == "same" else "newer"


def is_evaluated_against(evaluation: Evaluation | None, served: Manifest | None) -> bool:
    """Tells whether there is an evaluation, and its baseline was the `served` release.

    With None for `served`, it tells whether the evaluation was made while no release was live.
    """
    return evaluation is not None and evaluation.against == (served.id if served else None)


def reason_not_to_overwrite(
    recipe: Publishing, comparison: CheckpointComparison, *, is_linked: bool
) -> str | None:
    """Returns why a new release may not overwrite the one at its output, or None if it may.

    The reason is a clause for a message, such as "another recipe has it in service".

    Args:
        comparison: The two releases, and how their checkpoints compare.
        is_linked: Whether a link leads to the existing release. To replace that release is then to
            promote, so the rules of promotion apply too.
    """
    candidate, existing = comparison.candidate, comparison.current
    assert existing is not None
    if candidate.id == existing.id:
        return None  # It is the same model, mended or with more checks.
    if is_linked and not is_made_by_recipe(recipe, existing, candidate):
        return "another recipe has it in service"
    if is_linked and (reason := reason_not_to_promote(recipe, comparison, ())):
        return f"a link serves it, and {reason}"
    # With no link, servers read the output itself.
    if comparison.merit == "worse":
        return f"it is of a better checkpoint, `{existing.origin.name}`"
    if comparison.merit is None and comparison.doubt:
        return comparison.doubt
    # A person who names another training for this output means it, whichever is older.
    is_same_folder = training_id(existing.origin) == training_id(candidate.origin)
    is_related = is_same_folder or is_same_training(existing.origin, candidate.origin)
    if comparison.merit is None and is_related and comparison.age == "older":
        return f"it is of a later checkpoint, `{existing.origin.name}`"
    is_held = recipe.is_trial or recipe.promote is False
    if is_held and not (existing.trial or "overwrite" in recipe.overridden):
        return "this run is a trial, or was told not to promote"
    return None


def is_made_by_recipe(recipe: Publishing, release: Manifest, sample: Manifest) -> bool:
    """Tells whether `release` was made by `recipe`, given a `sample` release that it did make.

    The names must be equal. That is enough only if the recipe sets `name`, since the default comes
    from the file's name and many recipes are called `release.yaml`. Otherwise `release` must also
    share the recipe's folder or the training folder with `sample`, or record a checkpoint inside
    the recipe's folder.
    """
    if release.name != recipe.name:
        return False
    is_same_project = release.project is not None and release.project == sample.project
    is_same_training = training_id(release.origin) == training_id(sample.origin)
    is_inside = release.origin.location.startswith(f"{recipe.folder}/")  # Version 0.1 had paths.
    return bool(recipe.written.get("name")) or is_same_project or is_same_training or is_inside


def expired_releases(
    releases: Sequence[Manifest],
    keep: int,
    histories: Collection[History],
    others: Sequence[Manifest],
    unjudged: Collection[str] = (),
) -> list[Manifest]:
    """Returns those of `releases` that may be deleted under the recipe's `keep`, newest first.

    The `keep` newest stay, and so do the live release of each link and the one before it. The
    release that each of those was directly built on stays too. A trial, which is a release made
    with overridden settings, does not count towards `keep` unless it has been live.

    Args:
        histories: The history of every link that may lead to one of the releases.
        others: Releases that stay in any case, and so do their bases.
        unjudged: The ids of releases whose gate verdict is lost. They may have failed, so like
            trials they do not count towards `keep`.
    """
    served = {move.id for history in histories for move in lasting_moves(history)}
    latest_first = newest_first(releases, served)
    counted = [
        number
        for number, each in enumerate(latest_first)
        if each.id in served or not (each.trial or each.id in unjudged)
    ]
    spared = {each for history in histories for each in _ids_within_reach(history)}
    old = latest_first[counted[keep - 1] + 1 :] if len(counted) >= keep else []
    old = [release for release in old if release.id not in spared]
    kept = [release for release in (*releases, *others) if release not in old or release in others]
    bases = {base_release_id(each, history) for each in kept for history in histories or [()]}
    return [release for release in old if release.id not in bases and release not in others]


def base_release_id(release: Manifest, history: History) -> str | None:
    """Returns the id of the release that was the base model of `release`, or None if none was.

    `history`, the past targets of `latest`, is needed only for releases of version 0.1, which
    record just the base's path.
    """
    if release.base is None:
        return None
    if release.origin.training:
        return release.base.release
    return base_id_from_path(release.base.location, release.id, release.latest, ids_in(history))


def state_of(release: Manifest, evaluation: Evaluation | None, history: History | None) -> State:
    """Returns a release's state, such as "live", "held" or "rolled back", as `list` shows it.

    Args:
        evaluation: The gate's latest result for the release, if there is one.
        history: The targets that `latest` has had, ending with the live release. None if there is
            no `latest`.
    """
    is_worse, release_id = evaluation is not None and evaluation.is_worse, release.id
    if history is None:
        # A release that is worse than one that it replaced was put there by a person: not held.
        is_held = is_worse and not (evaluation and evaluation.against)
        return "held" if is_held or unproven_checks(release) else "published"
    if ids_in(history[-1:]) == (release_id,):
        return "live"
    departures = [after for move, after in itertools.pairwise(history) if move.id == release_id]
    if departures:
        return _STATES_AFTER.get(departures[-1].kind, "replaced")
    return "held" if is_worse or unproven_checks(release) else "waiting"


def _ids_within_reach(history: History) -> tuple[str, ...]:
    """Returns the ids of a link's live release and of the one before it.

    While a failed rollout could still send the link back, the same two are added for that case.
    """
    moves = lasting_moves(history)
    way_back = history and history[-1].rollout and history[-1].rollout.way_back
    if not way_back:
        return ids_in(moves[-2:])
    after_failure = lasting_moves((*moves, Move(id=way_back, kind="reverted")))
    return ids_in((*moves[-2:], *after_failure[-2:]))


def _blocking_moves(history: History, comparison: CheckpointComparison) -> History:
    """Returns the entries of `latest`'s `history` whose releases a run may not make live again.

    That is normally the whole history, since only a person may send `latest` back. There is an
    exception if `comparison` shows that the new release has a better checkpoint or a later step
    than the live one, or if a run has promoted a "best" checkpoint since a person last set
    `latest`. Then only the entries before that person's are returned, or none if no person has set
    it.

    The live release's entry is always included, as the last item.
    """
    since = max((n for n, move in enumerate(history) if move.is_by_a_person), default=0)
    is_ahead = comparison.merit == "better" or comparison.age == "later step"
    if is_ahead or any(move.kind == "best" for move in history[since:]):
        return (*history[:since], history[-1])
    return history
