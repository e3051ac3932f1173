"""Finds the releases that lie where a recipe puts them, in whichever store that is."""

import re
from collections.abc import Iterable
from pathlib import Path

from weightship.errors import InputError
from weightship.recipe.publishing import Publishing
from weightship.release.destinations.store import store_for
from weightship.release.manifest import Manifest
from weightship.release.output import ID_PLACEHOLDER, output_template
from weightship.storage.release_files import RECORDS, is_added_by_a_tool

# No release is damaged by these, but they may hold a person's work.
_KEPT_BY_TOOLS = re.compile(r"(^|/)\.(git|ipynb_checkpoints)(/|$)")


def release_at(place: Path | str) -> Manifest | None:
    """Returns the manifest of the release at a path or URL, if one is there."""
    return store_for(place).release_at(str(place))


def releases_around(output: str, *, is_strict: bool = False) -> dict[str, Manifest]:
    """Lists every release at a place that a recipe's output could be, under any name.

    With `is_strict`, a release that cannot be read is an error.
    """
    return store_for(output).releases(output, is_strict=is_strict)


def releases_of(recipe: Publishing) -> dict[str, Manifest]:
    """Lists the releases that have a recipe's name and lie where it puts them."""
    around = releases_around(recipe.output).items()
    return {place: manifest for place, manifest in around if is_in_place(recipe, place, manifest)}


def is_in_place(recipe: Publishing, place: str, manifest: Manifest) -> bool:
    """Tells whether a release has the recipe's name and lies where that puts it, unlike a copy."""
    try:
        template = output_template(recipe, manifest.origin)
    except InputError:  # The output needs a step, and the release has none.
        return False
    return manifest.name == recipe.name and place == template.replace(ID_PLACEHOLDER, manifest.id)


def not_its_own(names: Iterable[str], manifest: Manifest) -> list[str]:
    """Picks, from the files in a release's folder, those that a person may have added."""
    added = set(names) - {*manifest.files, *RECORDS}
    return sorted(
        name for name in added if not is_added_by_a_tool(name) or _KEPT_BY_TOOLS.search(name)
    )
