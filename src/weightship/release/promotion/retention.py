"""Carries out `keep`: deletes a recipe's old releases.

`rules.expired_releases` chooses them, and the store deletes them safely.
"""

from collections.abc import Iterator
from typing import Literal

from weightship.recipe.publishing import Publishing
from weightship.release.destinations.lookup import is_at_output_of, releases_around
from weightship.release.destinations.store import store_for
from weightship.release.manifest import Manifest, Release
from weightship.release.promotion.history import lasting_moves, reverted_ids
from weightship.release.promotion.rules import expired_releases, is_made_by_recipe
from weightship.release.proof import unproven_checks, with_later_checks
from weightship.release.scores import VERDICT, ScoreFolder, Verdict


def remove_expired(recipe: Publishing, made: Release) -> Iterator[str]:
    """Deletes the recipe's old releases beyond its `keep`, and yields a sentence on each.

    A sentence may also say why a release was kept after all. Nothing is deleted if `keep` is not
    set, or if the run is a trial, which overrides what the recipe builds. The deleting happens as
    the result is iterated.

    Args:
        made: This run's release, which always stays.
    """
    if recipe.keep is None or recipe.is_trial:
        return
    store, around = store_for(recipe.output), releases_around(recipe.output, is_strict=True)
    own = {
        location: found
        for location, found in around.items()
        if is_at_output_of(recipe, location, found)
        and is_made_by_recipe(recipe, found, made.manifest)
    }
    others = [
        made.manifest,
        *(found for path, found in around.items() if path not in own and found not in own.values()),
    ]
    histories = list(filter(None, store.histories(recipe, around)))
    served = {move.id for history in histories for move in lasting_moves(history)}
    reverted = {each for history in histories for each in reverted_ids(history)}
    states = {
        path: "held" if found.id in reverted else _outcome_of_checks(recipe, path, found)
        for path, found in own.items()
        if found.id not in served
    }
    # Counted apart, so that no run of bad checkpoints pushes out the releases that were good.
    held = [own[path] for path, state in states.items() if state == "held"]
    unjudged = {own[path].id for path, state in states.items() if state == "unjudged"}
    passed = [found for found in own.values() if found not in held]
    expired = [
        *expired_releases(passed, recipe.keep, histories, [*others, *held], unjudged),
        *expired_releases(held, recipe.keep, histories, [*others, *passed]),
    ]
    for path, manifest in own.items():
        if manifest in expired and (note := store.remove_release(recipe, path, manifest)):
            yield note


def _outcome_of_checks(
    recipe: Publishing, path: str, manifest: Manifest
) -> Literal["held", "passed", "unjudged"]:
    """Classes a release that has never been live as "held", "passed" or "unjudged".

    It is "held" if the gate found it worse, or if one of its exports was never checked in its
    runtime. It is "unjudged" if the gate's verdict should be stored beside it, and none can be
    read.
    """
    if unproven_checks(with_later_checks(path, manifest)):
        return "held"
    if verdict := ScoreFolder(path, manifest.id).read(VERDICT, Verdict):
        return "held" if verdict.evaluation.is_worse else "passed"
    # The verdict in release.json may have been reversed since, by the one that is lost.
    return "unjudged" if recipe.evaluate or manifest.evaluation else "passed"
