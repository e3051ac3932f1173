"""The rules of docs/promotion.md, for a disk and a store alike. Nothing here touches a file."""

from collections.abc import Collection, Sequence

from weightship.checkpoints.training.order import is_same_training, training_of
from weightship.recipe.publishing import Publishing
from weightship.release.evaluation import Evaluation
from weightship.release.manifest import Manifest
from weightship.release.promotion.history import History, MoveKind, ids_in, marks_of
from weightship.release.promotion.ordering import Contest, newest_first
from weightship.release.unproven import unproven_checks
from weightship.release.upgrades import base_id_from_path


def reason_to_stay(recipe: Publishing, contest: Contest, history: History) -> str | None:
    """Says why a run may not put its candidate in service. Returns None where it may."""
    candidate, current = contest.candidate, contest.current
    if recipe.promote is False:
        return "this run was told not to promote"
    if recipe.is_trial:
        keys = ", ".join(recipe.tried_keys)
        return f"this run is a trial, since it overrides the recipe's {keys}"
    if unproven_checks(candidate):
        return "an export of this release was never run"
    if recipe.require_approval:
        return "the recipe requires approval (require_approval)"
    if reason := reason_in_the_checkpoints(contest):
        return reason
    if current and not contest.is_later:
        if contest.standing is None:
            return f"it points at a later release, of `{current.origin.location}`"
        if history and history[-1].is_by_a_person:
            return f"a person put a later release in service, of `{current.origin.location}`"
    if not history or history[-1].id == candidate.id:
        return None
    history = _binding(history, contest)
    # `latest` goes back only when a person says so.
    if candidate.id in ids_in(history):
        return "it was moved away from this release before"
    marks = set(marks_of(candidate))
    if not marks & set(history[-1].marks) and any(marks & set(move.marks) for move in history):
        return "it was moved away from a release of this checkpoint before"
    return None


def reason_in_the_checkpoints(contest: Contest) -> str | None:
    """Says why the candidate's checkpoint may not replace the current one, if it may not."""
    if contest.standing == "better":
        return None
    if contest.current is None:
        return contest.doubt
    location = contest.current.origin.location
    if contest.standing == "worse" and contest.is_ranked_by_scores:
        return f"it points at a better checkpoint, `{location}`"
    if contest.standing == "worse":
        return (
            f"it points at `{location}`, the best checkpoint, on which training ended "
            "(set pick: best or pick: newest)"
        )
    if contest.age == "older":
        return f"it points at a later release, of `{location}`"
    return contest.doubt


def is_judged_against(evaluation: Evaluation | None, served: Manifest | None) -> bool:
    """Whether the gate compared with what is in service now: this release, or none."""
    return evaluation is not None and evaluation.against == (served.id if served else None)


def reason_to_keep(recipe: Publishing, contest: Contest, *, is_linked: bool) -> str | None:
    """Says why `overwrite` may not replace a release. To replace one in service is to promote."""
    candidate, existing = contest.candidate, contest.current
    assert existing is not None
    if candidate.id == existing.id:
        return None  # The same model, mended or with more checks.
    if is_linked and not is_own(recipe, existing, candidate):
        return "another recipe has it in service"
    if is_linked and (reason := reason_to_stay(recipe, contest, ())):
        return f"a link serves it, and {reason}"
    # With no link, servers read the output itself.
    if contest.standing == "worse":
        return f"it is of a better checkpoint, `{existing.origin.name}`"
    if contest.standing is None and contest.doubt:
        return contest.doubt
    # A person who names another training for this output means it, whichever is older.
    is_same_folder = training_of(existing.origin) == training_of(candidate.origin)
    is_related = is_same_folder or is_same_training(existing.origin, candidate.origin)
    if contest.standing is None and is_related and contest.age == "older":
        return f"it is of a later checkpoint, `{existing.origin.name}`"
    is_held = recipe.is_trial or recipe.promote is False
    if is_held and not (existing.trial or "overwrite" in recipe.overridden):
        return "this run is a trial, or was told not to promote"
    return None


def is_own(recipe: Publishing, release: Manifest, sample: Manifest) -> bool:
    """Whether the recipe that made `sample` made `release`. Many a recipe is a `release.yaml`."""
    if release.name != recipe.name:
        return False
    is_same_project = release.project is not None and release.project == sample.project
    is_same_training = training_of(release.origin) == training_of(sample.origin)
    is_inside = release.origin.location.startswith(f"{recipe.folder}/")  # Version 0.1 had paths.
    return bool(recipe.written.get("name")) or is_same_project or is_same_training or is_inside


def surplus(
    releases: Sequence[Manifest],
    keep: int,
    histories: Collection[History],
    others: Sequence[Manifest],
    unjudged: Collection[str] = (),
) -> list[Manifest]:
    """Returns all but the `keep` latest releases, the served, their predecessors, and all bases.

    A trial takes no place among the `keep`, and neither do the `unjudged` ids, which may be
    held. `others` are spared in any case, with their bases.
    """
    served = {move.id for history in histories for move in history}
    latest_first = newest_first(releases, served)
    places = [
        number
        for number, each in enumerate(latest_first)
        if each.id in served or not (each.trial or each.id in unjudged)
    ]
    spared = {move.id for history in histories for move in history[-2:]}
    old = latest_first[places[keep - 1] + 1 :] if len(places) >= keep else []
    old = [release for release in old if release.id not in spared]
    kept = [release for release in (*releases, *others) if release not in old or release in others]
    bases = {base_id(each, history) for each in kept for history in histories or [()]}
    return [release for release in old if release.id not in bases and release not in others]


def base_id(release: Manifest, history: History) -> str | None:
    """The release that this one was built on, if its base was one."""
    if release.base is None:
        return None
    if release.origin.training:
        return release.base.release
    return base_id_from_path(release.base.location, release.id, release.latest, ids_in(history))


def kind_of_promotion(contest: Contest) -> MoveKind:
    """Returns the kind of the move by which a run puts its candidate in service."""
    if contest.current is None:
        return "first"
    if contest.standing == "better":
        return "best"
    return "changed" if contest.age == "same" else "newer"


def _binding(history: History, contest: Contest) -> History:
    """Returns the moves that bar a return to their release, and then the last move.

    A better or later step may undo what only runs have done, but not what a person did.
    """
    since = max((n for n, move in enumerate(history) if move.is_by_a_person), default=0)
    is_ahead = contest.standing == "better" or contest.age == "later step"
    if is_ahead or any(move.kind == "best" for move in history[since:]):
        return (*history[:since], history[-1])
    return history
