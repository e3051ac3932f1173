"""The releases that lie where a recipe puts them, on a disk or in a store."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from weightship.errors import InputError
from weightship.recipe.publishing import Publishing
from weightship.references import is_url
from weightship.release.manifest import Manifest, read_manifest
from weightship.release.output import ID_PLACEHOLDER, output_pattern, output_template
from weightship.storage.files import LocalFile
from weightship.storage.places import matching
from weightship.storage.release_files import MANIFEST, RECORDS, is_added_by_a_tool
from weightship.storage.workspace import workspace

# No release is damaged by these, but they may hold a person's work.
_KEPT_BY_TOOLS = re.compile(r"(^|/)\.(git|ipynb_checkpoints)(/|$)")


def release_at(place: Path | str) -> Manifest | None:
    if is_url(str(place)):
        from weightship.storage.objects import find_object

        record = find_object(f"{place}/{MANIFEST}")
        return read_manifest(record) if record else None
    try:
        return read_manifest(LocalFile(Path(place, MANIFEST)))
    except InputError:
        return None


def releases_of(recipe: Publishing) -> dict[str, Manifest]:
    """Only those with its name that stand where it puts them: no copy, and no link."""
    return {
        place: manifest
        for place, manifest in releases_around(recipe.output).items()
        if manifest.name == recipe.name and place == _place(recipe, manifest)
    }


def releases_around(output: str) -> dict[str, Manifest]:
    """Every release at a place that a recipe's output could be, under any name."""
    matches = sorted(matching(output_pattern(output)))
    places = [place for place in matches if is_url(place) or not Path(place).is_symlink()]
    return {place: found for place in places if (found := release_at(place))}


def added_by_a_person(path: Path, manifest: Manifest) -> list[str]:
    """The files and links in a release's folder that neither it nor a tool brought."""

    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot list {error.filename}: {error.strerror}.") from error

    inside = (
        os.path.relpath(Path(folder, name), path)
        for folder, folders, files in os.walk(path, onerror=refuse)
        for name in (*files, *(each for each in folders if Path(folder, each).is_symlink()))
    )
    return not_its_own(inside, manifest)


def not_its_own(names: Iterable[str], manifest: Manifest) -> list[str]:
    added = set(names) - {*manifest.files, *RECORDS}
    return sorted(
        name for name in added if not is_added_by_a_tool(name) or _KEPT_BY_TOOLS.search(name)
    )


@contextlib.contextmanager
def holding(release: Path) -> Iterator[Path]:
    """Locks a release against being replaced, removed or linked to. Yields a scratch folder."""
    with workspace(release.parent, f"release {release.name}") as scratch:
        yield scratch


def _place(recipe: Publishing, manifest: Manifest) -> str | None:
    try:
        return output_template(recipe, manifest.origin).replace(ID_PLACEHOLDER, manifest.id)
    except InputError:
        return None
