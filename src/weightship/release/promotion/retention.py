"""Carries out `keep`."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal

from weightship.errors import InputError
from weightship.recipe.publishing import Publishing
from weightship.references import is_url
from weightship.release.destinations.disk_link import history_of
from weightship.release.destinations.latest import links_in
from weightship.release.destinations.links import leading_to, links_around, links_note
from weightship.release.destinations.published import (
    added_by_a_person,
    holding,
    release_at,
    releases_around,
    releases_of,
)
from weightship.release.manifest import Manifest, Release
from weightship.release.output import fixed_root, output_pattern
from weightship.release.promotion.history import History
from weightship.release.promotion.rules import is_own, surplus
from weightship.release.scores import VERDICT, ScoreFolder, Verdict
from weightship.release.unproven import unproven_checks, with_later_checks
from weightship.storage.descriptors import descriptors
from weightship.storage.places import matching
from weightship.storage.release_files import MANIFEST


def remove_surplus(recipe: Publishing, made: Release) -> Iterator[str]:
    """Yields a note for each release that is past `keep`."""
    if recipe.keep is None or recipe.is_trial:
        return
    around = releases_around(recipe.output)
    _check_none_is_missed(recipe.output, around)
    own = {
        place: found
        for place, found in releases_of(recipe).items()
        if is_own(recipe, found, made.manifest)
    }
    histories = _histories(recipe, around)
    others = [
        made.manifest,
        *(found for path, found in around.items() if path not in own and found not in own.values()),
    ]
    histories = list(filter(None, histories))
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
        if manifest in unwanted and is_url(path):
            from weightship.release.destinations.s3_removal import remove_release

            yield from filter(None, [remove_release(path)])
        elif manifest in unwanted:
            yield from _remove(recipe, Path(path), manifest)


def _check_none_is_missed(output: str, found: Mapping[str, Manifest]) -> None:
    """A release on a disk that cannot be read may be built on one of ours."""
    for place in () if is_url(output) else matching(output_pattern(output)):
        if place not in found and "lost+found" not in Path(place).parts:
            try:
                descriptors.close(descriptors.open(Path(place, MANIFEST)))
            except (FileNotFoundError, NotADirectoryError):
                pass
            except OSError as error:
                raise InputError(
                    f"`keep` removed nothing, since it cannot read {place}: {error.strerror}.\n"
                    "Make that readable, or move it away."
                ) from error


def _histories(recipe: Publishing, releases: Mapping[str, Manifest]) -> list[History]:
    if is_url(recipe.output):
        from weightship.release.destinations.s3_pointer import open_pointer
        from weightship.release.destinations.s3_removal import pointers_around

        return [open_pointer(link).history for link in pointers_around(releases)]
    paths = {Path(place): found for place, found in releases.items()}
    return [history_of(link) for link in _links(recipe, paths)]


def _links(recipe: Publishing, releases: Mapping[Path, Manifest]) -> set[Path]:
    """A link beside its release has no note, so that folder's listing must not fail unseen."""
    folders = {str(path.parent) for path in releases}
    return links_around(recipe, releases).union(*(map(Path, links_in(each)) for each in folders))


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


def _remove(recipe: Publishing, path: Path, manifest: Manifest) -> Iterator[str]:
    with holding(path) as scratch:
        if release_at(path) != manifest:  # Another run was quicker.
            return
        # Looked for again under the lock, which a promotion takes too.
        if links := leading_to(path, _links(recipe, {path: manifest})):
            note = f"Kept `{path}`, because `{links[0]}` leads to it."
        elif added := added_by_a_person(path, manifest):
            note = f"Kept `{path}`, because `{added[0]}` was added to it."
        else:
            path.rename(scratch / "removed")  # In one step, so that half of it is never seen.
            links_note(path).unlink(missing_ok=True)
            ScoreFolder(path, manifest.id).remove()
            note = f"Removed the old release `{path}`."
    # With `{step}/{id}`, each release has a folder of its own above it.
    with contextlib.suppress(OSError):
        for parent in path.parents[: len(path.parts) - len(fixed_root(recipe.output).parts) - 1]:
            parent.rmdir()
    yield note
