"""The rules of docs/promotion.md, for a disk and a store alike. Nothing here touches a file."""

import functools
from collections.abc import Collection, Sequence

from weightship.recipe.publishing import Publishing
from weightship.release.evaluation import Evaluation
from weightship.release.history import BY_HAND, ROLLED_BACK, History, ids_in, marks_of
from weightship.release.manifest import Manifest
from weightship.weights.order import is_newer, training_of
from weightship.weights.ranking import Ranking, Standing

_BEST = "the best checkpoint"


def reason_to_stay(
    recipe: Publishing,
    candidate: Manifest,
    current: Manifest | None,
    history: History,
    ranking: Ranking | None = None,
) -> str | None:
    """Why a run may not put `candidate` in service in place of `current`; None where it may."""
    if recipe.promote is False:
        return "this run was told not to promote"
    if recipe.is_trial:
        keys = ", ".join(recipe.tried_keys)
        return f"this run is a trial, since it overrides the recipe's {keys}"
    if recipe.require_approval:
        return "the recipe requires approval (require_approval)"
    standing = _standing(candidate, current, ranking)
    if current and standing == "worse":
        if ranking and ranking.scores:
            return f"it points at a better checkpoint, `{current.origin.location}`"
        return (
            f"it points at `{current.origin.location}`, the best checkpoint, on which training "
            "ended (set pick: best or pick: newest)"
        )
    if current and standing != "newer" and not _is_later(candidate, current):
        if standing is None:
            return f"it points at a later release, of `{current.origin.location}`"
        if history and history[-1].is_by_a_person:
            return f"a person put a later release in service, of `{current.origin.location}`"
    if not history or history[-1].id == candidate.id:
        return None
    history = _binding(history, standing)
    # `latest` goes back only when a person says so.
    if candidate.id in ids_in(history):
        return "it was moved away from this release before"
    marks = set(marks_of(candidate))
    if not marks & set(history[-1].marks) and any(marks & set(move.marks) for move in history):
        return "it was moved away from a release of this checkpoint before"
    return None


def is_judged_against(evaluation: Evaluation | None, served: Manifest | None) -> bool:
    """Whether the gate compared with what is in service now: this release, or none."""
    return evaluation is not None and evaluation.against == (served.id if served else None)


def reason_to_keep(
    recipe: Publishing,
    candidate: Manifest,
    occupant: Manifest,
    ranking: Ranking | None,
    *,
    is_linked: bool,
) -> str | None:
    """Why `overwrite` may not replace a release. To replace one in service is to promote."""
    if candidate.id == occupant.id:
        return None  # The same model, mended or with more checks.
    if is_linked and not is_own(recipe, occupant, candidate):
        return "another recipe has it in service"
    if is_linked and (reason := reason_to_stay(recipe, candidate, occupant, (), ranking)):
        return f"a link serves it, and {reason}"
    # With no link, servers read the output itself.
    standing = _standing(candidate, occupant, ranking)
    if standing == "worse":
        return f"it is of a better checkpoint, `{occupant.origin.name}`"
    is_same_folder = training_of(occupant.origin) == training_of(candidate.origin)
    if standing is None and is_same_folder and _is_of_a_newer_checkpoint(occupant, candidate):
        return f"it is of a later checkpoint, `{occupant.origin.name}`"
    is_held = recipe.is_trial or recipe.promote is False
    if is_held and not (occupant.trial or "overwrite" in recipe.overridden):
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
) -> list[Manifest]:
    """All but the `keep` latest releases, those in service, their predecessors, and all bases.

    A trial takes no place among the `keep`. `others` are spared in any case, with their bases.
    """
    latest_first = sorted(releases, key=functools.cmp_to_key(_compare), reverse=True)
    served = {move.id for history in histories for move in history}
    places = [n for n, each in enumerate(latest_first) if not each.trial or each.id in served]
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
    # Version 0.1 recorded only the base's path: the link, or a release's own folder.
    name, ids = release.base.location.rpartition("/")[2], ids_in(history)
    if name == (release.latest or "").rpartition("/")[2] and release.id in ids[1:]:
        return ids[ids.index(release.id, 1) - 1]
    return name if name in ids else None


def why_promoted(
    release: Manifest, current: Manifest | None, ranking: Ranking | None = None, *, by_hand: bool
) -> str:
    """For the history."""
    if by_hand:
        return ROLLED_BACK if current and _is_later(current, release) else BY_HAND
    if current is None:
        return "the first release"
    standing = _standing(release, current, ranking)
    if standing == "better":
        return _BEST
    is_of_a_newer = standing == "newer" or _is_of_a_newer_checkpoint(release, current)
    return "a newer checkpoint" if is_of_a_newer else "a changed recipe"


def _standing(candidate: Manifest, current: Manifest | None, ranking: Ranking | None) -> Standing:
    return ranking.standing(candidate.origin, current.origin) if ranking and current else None


def _binding(history: History, standing: Standing) -> History:
    """The moves that bar a return, and the last. A score may undo what only runs have done."""
    since = max((n for n, move in enumerate(history) if move.is_by_a_person), default=0)
    if standing == "better" or any(move.why == _BEST for move in history[since:]):
        return (*history[:since], history[-1])
    return history


def _compare(one: Manifest, other: Manifest) -> int:
    return _is_later(one, other) - _is_later(other, one)


def _is_later(one: Manifest, other: Manifest) -> bool:
    """By checkpoint; between two releases of one checkpoint, by when they were made."""
    if _is_of_a_newer_checkpoint(one, other) or _is_of_a_newer_checkpoint(other, one):
        return _is_of_a_newer_checkpoint(one, other)
    return one.created_at > other.created_at


def _is_of_a_newer_checkpoint(one: Manifest, other: Manifest) -> bool:
    return is_newer(one.origin, other.origin, (one.created_at, other.created_at))
