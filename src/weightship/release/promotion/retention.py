"""Carries out `keep`."""

from collections.abc import Iterator
from typing import Literal

from weightship.recipe.publishing import Publishing
from weightship.release.destinations.published import is_in_place, releases_around
from weightship.release.destinations.store import store_for
from weightship.release.manifest import Manifest, Release
from weightship.release.promotion.rules import is_own, surplus
from weightship.release.scores import VERDICT, ScoreFolder, Verdict
from weightship.release.unproven import unproven_checks, with_later_checks


def remove_surplus(recipe: Publishing, made: Release) -> Iterator[str]:
    """Removes the releases that are past `keep`, and yields a note on each."""
    if recipe.keep is None or recipe.is_trial:
        return
    store, around = store_for(recipe.output), releases_around(recipe.output, is_strict=True)
    own = {
        place: found
        for place, found in around.items()
        if is_in_place(recipe, place, found) and is_own(recipe, found, made.manifest)
    }
    others = [
        made.manifest,
        *(found for path, found in around.items() if path not in own and found not in own.values()),
    ]
    histories = list(filter(None, store.histories(recipe, around)))
    served = {move.id for history in histories for move in history}
    states = {
        path: _state(recipe, path, found) for path, found in own.items() if found.id not in served
    }
    # Counted apart, so that no run of bad checkpoints pushes out the releases that were good.
    held = [own[path] for path, state in states.items() if state == "held"]
    unjudged = {own[path].id for path, state in states.items() if state == "unjudged"}
    passed = [found for found in own.values() if found not in held]
    unwanted = [
        *surplus(passed, recipe.keep, histories, [*others, *held], unjudged),
        *surplus(held, recipe.keep, histories, [*others, *passed]),
    ]
    for path, manifest in own.items():
        if manifest in unwanted and (note := store.remove_release(recipe, path, manifest)):
            yield note


def _state(
    recipe: Publishing, path: str, manifest: Manifest
) -> Literal["held", "passed", "unjudged"]:
    """Tells what the gate and the checks made of a release that has never been live."""
    if unproven_checks(with_later_checks(path, manifest)):
        return "held"
    if verdict := ScoreFolder(path, manifest.id).read(VERDICT, Verdict):
        return "held" if verdict.evaluation.is_worse else "passed"
    # The verdict in release.json may have been reversed since, by the one that is lost.
    return "unjudged" if recipe.evaluate or manifest.evaluation else "passed"
