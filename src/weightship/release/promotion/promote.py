"""Moves `latest` where the rules allow it, and removes old releases."""

import contextlib
import shlex
from dataclasses import dataclass

from weightship.checkpoints.inputs import Inputs
from weightship.errors import InputError
from weightship.interrupts import pass_commit_point
from weightship.recipe.publishing import Publishing
from weightship.release.destinations.latest import open_latest
from weightship.release.destinations.published import release_at, releases_around
from weightship.release.destinations.store import Latest
from weightship.release.manifest import Manifest, Release
from weightship.release.output import latest_link
from weightship.release.promotion.history import having_served, ids_in, new_move, with_marks
from weightship.release.promotion.ordering import contest
from weightship.release.promotion.retention import remove_surplus
from weightship.release.promotion.rules import is_judged_against, kind_of_promotion, reason_to_stay
from weightship.release.promotion.states import state_of
from weightship.storage.places import real_place


@dataclass(frozen=True)
class StaleEvaluation:
    """Says that the gate compared the release with one that is no longer live. Nothing was done."""


def promote_latest(
    recipe: Publishing, release: Release, inputs: Inputs | None = None
) -> Release | StaleEvaluation:
    """Points `latest` at the release if the rules allow it, and then carries out `keep`.

    Returns the release with its new state, and with notes on what was done and why.
    """
    link, outcome, state = latest_link(recipe), None, release.state
    try:
        while link and outcome is None:
            with open_latest(link) as latest:
                if recipe.evaluate and not _is_judged(release, latest):
                    return StaleEvaluation()
                outcome = _advance(recipe, release, inputs, link, latest)
                history = having_served(latest.history, latest.current)
                state = state_of(release.manifest, release.evaluation, history)
        notes = [*(outcome[1:] if outcome else ()), *remove_surplus(recipe, release)]
    except InputError as error:
        raise InputError(f"{error}\nThe release itself is whole, at {release.path}.") from error
    promoted, link_note = outcome or (False, "")
    return release.model_copy(
        update={
            "promoted": promoted,
            "state": "live" if promoted else state,
            "notes": (*release.notes, *notes),
            "link_note": link_note,
        }
    )


def _is_judged(release: Release, latest: Latest) -> bool:
    if latest.current and latest.current.id == release.id:
        return release.evaluation is not None
    return is_judged_against(release.evaluation, latest.current)


def _advance(
    recipe: Publishing, release: Release, inputs: Inputs | None, link: str, latest: Latest
) -> tuple[bool, str] | None:
    """Whether what `latest` serves has changed, and a note. None if it moved meanwhile."""
    place, manifest = real_place(release.path), release.manifest
    there = release_at(place)
    if there is None or there.id != release.id:
        return False, "A run beside this one has already removed or replaced this release."
    if latest.target == place:
        if ids_in(latest.history[-1:]) == (release.id,) or release.status != "published":
            # A release that this run made is new in service, whoever moved the link.
            return release.status == "published", f"`{link}` points at this release."
        history, move = latest.history, new_move(manifest, "overwrite")
    else:
        around = _releases_around(recipe)
        history = with_marks(having_served(latest.history, latest.current), around)
        compared = contest(manifest, latest.current, inputs, around)
        reason = reason_to_stay(recipe, compared, history)
        is_served = latest.current and latest.current.id == release.id  # From another folder.
        if release.evaluation and release.evaluation.is_worse and not is_served:
            reason = "this release is worse, and is held"
        if latest.is_foreign:
            reason = f"it points at `{latest.target}`, which is not a release"
        if reason:
            option = [] if manifest.latest else ["--latest", link]
            command = shlex.join(["weightship", "promote", str(release.path), *option])
            return False, f"`{link}` was not moved: {reason}. To move it, run `{command}`."
        move = new_move(manifest, kind_of_promotion(compared))
    pass_commit_point()
    has_moved = latest.move_to(place, history, move)
    return (True, f"`{link}` now points at this release.") if has_moved else None


def _releases_around(recipe: Publishing) -> list[Manifest]:
    with contextlib.suppress(InputError):  # Another recipe's damaged release stops no promotion.
        return list(releases_around(recipe.output).values())
    return []
