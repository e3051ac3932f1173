"""Finds published releases and their `latest`, in whichever store they lie."""

import re
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path

from weightship.errors import InputError
from weightship.recipe.publishing import Publishing
from weightship.release.destinations.store import Latest, store_for
from weightship.release.manifest import Manifest
from weightship.release.output import ID_PLACEHOLDER, output_template
from weightship.release.promotion.history import History, Move, history_ending_with
from weightship.storage.release_files import RECORDS, is_added_by_a_tool

# Tools add these folders, which damage no release. But they may hold a person's work.
_KEPT_BY_TOOLS = re.compile(r"(^|/)\.(git|ipynb_checkpoints)(/|$)")


def release_at(location: Path | str) -> Manifest | None:
    """Returns the manifest of the release at a path or URL, or None if none is there.

    An unreadable release.json gives None on a disk, and raises in an object store.
    """
    return store_for(location).release_at(str(location))


def releases_around(output: str, *, is_strict: bool = False) -> dict[str, Manifest]:
    """Returns the manifest of every release that matches a recipe's output, by location.

    The placeholders match anything, so other recipes' releases are included. A release.json that
    cannot be opened raises an error with `is_strict`, and always in an object store.
    """
    return store_for(output).releases(output, is_strict=is_strict)


def releases_of(recipe: Publishing) -> dict[str, Manifest]:
    """Returns the releases that have a recipe's name and lie where it puts them, by location."""
    around = releases_around(recipe.output).items()
    return {
        location: manifest
        for location, manifest in around
        if is_at_output_of(recipe, location, manifest)
    }


def is_at_output_of(recipe: Publishing, location: str, manifest: Manifest) -> bool:
    """Tells whether a release has the recipe's name, and lies where the recipe would publish it.

    It is false for a copy of the release at another `location`.
    """
    try:
        template = output_template(recipe, manifest.origin)
    except InputError:  # The output needs a step, and the release has none.
        return False
    return manifest.name == recipe.name and location == template.replace(
        ID_PLACEHOLDER, manifest.id
    )


def files_added_to_release(names: Iterable[str], manifest: Manifest) -> list[str]:
    """Returns those of `names`, the files in a release's folder, that a person may have added.

    The release's own files are left out, and so is clutter such as `.DS_Store`. Files in `.git` and
    `.ipynb_checkpoints` are returned, since they may hold a person's work.
    """
    added = set(names) - {*manifest.files, *RECORDS}
    return sorted(
        name for name in added if not is_added_by_a_tool(name) or _KEPT_BY_TOOLS.search(name)
    )


def open_latest(link: str) -> AbstractContextManager[Latest]:
    """Returns a context in which a `latest` link can be read and repointed.

    On a disk, entering it waits for the link's lock.
    """
    return store_for(link).open_latest(link)


def live_at(link: str) -> Manifest | None:
    """Returns the manifest of the release that a link leads to, if any. It takes no lock."""
    return store_for(link).live_at(link)


def history_at(link: str) -> History:
    """Returns a `latest` link's changes of target, oldest first, without taking its lock.

    The last entry is for the live release, and is added if it went unrecorded, as when the link was
    set with `ln`. If no release is live, an entry with an empty id is added instead.
    """
    history, current = store_for(link).read_latest(link)
    if current is None:
        return (*history, Move(id="", kind="by hand"))
    return history_ending_with(history, current)


def recorded_link(location: str, manifest: Manifest) -> str | None:
    """Returns the path or URL of the `latest` that `manifest` names, or None if it names none.

    The manifest stores it relative to the release's folder, `location`.
    """
    if manifest.latest is None:
        return None
    return store_for(location).recorded_link(location, manifest.latest)
