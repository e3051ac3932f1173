"""Lists the releases of a recipe or in a folder, and finds one by what a person calls it.

`list`, `show`, `promote`, `rollback` and `push` all look releases up here. Nothing is verified.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from weightship.errors import InputError, listed
from weightship.recipe.loading import is_recipe, load_recipe
from weightship.recipe.publishing import Publishing
from weightship.references import absolute, parent_of
from weightship.release.destinations.lookup import (
    history_at,
    recorded_link,
    release_at,
    releases_of,
)
from weightship.release.destinations.store import store_for
from weightship.release.evaluation import Evaluation
from weightship.release.manifest import Manifest, State
from weightship.release.output import latest_link
from weightship.release.promotion.history import History, ids_in, last_rollout_of
from weightship.release.promotion.rules import state_of
from weightship.release.proof import with_later_checks
from weightship.release.rollout import RolloutRecord
from weightship.release.scores import Verdict, verdict_of
from weightship.storage.folders import Folder
from weightship.storage.locate import locate
from weightship.storage.paths import link_target, resolve_links
from weightship.storage.release_files import CHECKSUMS, MANIFEST

MIN_PREFIX = 4
_DEPTH = 3  # How deep a folder is searched, as for releases/{name}/{step}/{id}.


@dataclass(frozen=True)
class Entry:
    """A published release, with the `latest` that serves it or would.

    Attributes:
        location: The release's folder or URL.
        manifest: Its manifest, with the results of any later checks.
        link: Its `latest`, or None if none is known.
        history: The moves of that link, as `history_at` gives them, or None without a link.
    """

    location: str
    manifest: Manifest
    link: str | None
    history: History | None

    @functools.cached_property
    def verdict(self) -> Verdict | None:
        """The gate's latest verdict on the release, or None if no readable one is stored."""
        return verdict_of(self.location, self.manifest)

    @property
    def evaluation(self) -> Evaluation | None:
        """The gate's latest scores for the release, or None if no readable ones are stored."""
        return self.verdict.evaluation if self.verdict else None

    @property
    def state(self) -> State:
        """The release's state as `list` shows it, such as "live" or "held"."""
        return state_of(self.manifest, self.evaluation, self.history)

    @property
    def rollout(self) -> RolloutRecord | None:
        """How the release's last rollout ended, or None if it has had none."""
        return last_rollout_of(self.manifest.id, self.history or ())


def recipe_at(reference: str) -> Publishing | None:
    """Loads the recipe that `reference` names, or returns None if it names a folder or a URL."""
    return load_recipe(reference) if is_recipe(reference) or Path(reference).is_file() else None


def recipes_in_working_folder() -> list[Publishing]:
    """Loads the valid recipes that lie directly in the working folder."""
    recipes: list[Publishing] = []
    with contextlib.suppress(OSError):  # A folder may allow access but no listing.
        for path in sorted(Path.cwd().iterdir()):
            if is_recipe(str(path)):
                with contextlib.suppress(InputError):  # Not every YAML file is a recipe.
                    recipes.append(load_recipe(path))
    return recipes


def entries_of(reference: str) -> list[Entry]:
    """Lists the releases that belong to a recipe file, a folder or a URL prefix, newest first.

    A folder is searched three levels deep.
    """
    if recipe := recipe_at(reference):
        return entries_of_recipe(recipe)
    return _make_entries(dict(_releases_in(_open_folder(reference), _DEPTH)), None)


def entries_of_recipe(recipe: Publishing) -> list[Entry]:
    """Lists the releases that have the recipe's name and lie at its output, newest first."""
    return _make_entries(releases_of(recipe), latest_link(recipe))


def entries_beside(entry: Entry) -> list[Entry]:
    """Lists the releases in the folder that holds the release `entry`, newest first.

    If the `latest` link of `entry` lies in a folder further up, that folder is searched instead.
    Each release's state is judged by that link. The search goes two levels deep. A folder that
    cannot be listed gives just `entry`.
    """
    root = parent_of(entry.location)
    if entry.link and entry.location.startswith(f"{parent_of(entry.link)}/"):
        root = parent_of(entry.link)
    try:
        return _make_entries(dict(_releases_in(_open_folder(root), 2)), entry.link)
    except InputError:  # The folder may allow access but no listing.
        return [entry]


def find_entry(wanted: str, within: str | None = None) -> Entry:
    """Returns the release that a person means by a folder, URL, link or name.

    A name is an id or its start, the name of the release's folder, or the name or path of its
    checkpoint. Raises InputError unless exactly one release fits.

    Args:
        within: The recipe or folder in which to look up a name. By default that is the folder
            written before the name, as in `releases/6c1a`, or else the working folder's recipes.
    """
    if within is None and is_release(wanted):
        location = link_target(_open_folder(wanted).label)
        manifest = release_at(location)
        if manifest is None:
            raise InputError(f"The {MANIFEST} of {location} cannot be read. `verify` says why.")
        return _make_entries({location: manifest}, None)[0]
    if within is not None:
        return _entry_named(entries_of(within), wanted, within)
    folder, slash, name = wanted.rstrip("/").rpartition("/")
    entries = entries_of(folder) if folder else [] if slash else _entries_in_working_folder()
    if not (entries or slash):
        raise InputError(
            f"{wanted} is not a release, and there are none here to look it up among.\n"
            "Name their recipe or folder with --recipe."
        )
    if not entries:
        label = locate(absolute(wanted, Path.cwd())).label
        raise InputError(f"{label} is not a release: it has no {MANIFEST}.")
    return _entry_named(entries, name, folder or "This folder")


def find_release(recipe: Publishing, wanted: str) -> str:
    """Returns the location of the recipe's own release with this id, folder or checkpoint name."""
    return _entry_named(entries_of_recipe(recipe), wanted, recipe.name).location


def entry_to_show(wanted: str, within: str | None) -> Entry:
    """Returns the release that `weightship show` reports on when given `wanted`.

    A recipe file means its live release, or else its newest. Anything else is a folder, URL, link
    or name, and a name is looked up in the recipe or folder `within`.
    """
    if not is_recipe(wanted):
        return find_entry(wanted, within)
    entries = entries_of(wanted)
    if not entries:
        raise InputError(f"{wanted} has made no release yet.")
    return next((entry for entry in entries if entry.state == "live"), entries[0])


def is_release(reference: str) -> bool:
    """Tells whether `reference` is a folder with release.json or SHA256SUMS, even a damaged one."""
    try:
        located = locate(absolute(reference, Path.cwd()))
    except InputError:
        return False
    return located.file is None and bool({MANIFEST, CHECKSUMS} & set(located.folder.files))


def _entry_named(entries: list[Entry], wanted: str, owner: str) -> Entry:
    """Returns the one entry that a name means. Raises InputError if none or several fit.

    An id, a folder or a checkpoint's name is tried first, and then the start of an id (at least
    four characters) or the end of a checkpoint's path.

    Args:
        owner: The recipe or folder that the entries are of, for the message.
    """
    name = wanted.rstrip("/")
    found = [
        entry
        for entry in entries
        if name
        in (entry.manifest.id, entry.manifest.origin.name, entry.location.rpartition("/")[2])
        or ("/" in name and resolve_links(name) == resolve_links(entry.location))
    ] or [
        entry
        for entry in entries
        if (len(name) >= MIN_PREFIX and entry.manifest.id.startswith(name))
        or _has_same_ending(name, entry.manifest.origin.location)
    ]
    if len(found) == 1:
        return found[0]
    choices = listed(
        f"{each.location}, of {each.manifest.origin.name}" for each in found or entries
    )
    raise InputError(
        f"{owner} has {'several releases' if found else 'no release'} called {wanted!r}.\n"
        + (f"Name one of:{choices}" if choices else "It has none yet.")
    )


def _has_same_ending(name: str, location: str) -> bool:
    """Tells whether two paths end in the same parts, as far back as the shorter one goes.

    `runs/chat/checkpoint-5` matches `../chat/checkpoint-5`, since `..` is ignored. A person may
    copy a checkpoint's path from a run's title, while the release records less of it.
    """
    parts = ([part for part in each.split("/") if part != ".."][::-1] for each in (name, location))
    return bool(name.strip("./")) and all(one == other for one, other in zip(*parts, strict=False))


def _entries_in_working_folder() -> list[Entry]:
    """Lists the releases of all the recipe files in the working folder.

    If that finds none, it lists the releases that lie up to three levels below the working folder.
    """
    found: dict[str, Entry] = {}
    for recipe in recipes_in_working_folder():
        with contextlib.suppress(InputError):  # Its output may be out of reach.
            for entry in entries_of_recipe(recipe):
                if found.setdefault(entry.location, entry).link != entry.link:
                    # Two recipes with a link each: the release's own record decides.
                    found[entry.location] = _make_entries({entry.location: entry.manifest}, None)[0]
    return list(found.values()) or entries_of(".")


def _make_entries(releases: Mapping[str, Manifest], link: str | None) -> list[Entry]:
    """Pairs each release with a `latest` link and that link's history, and lists them newest first.

    Args:
        releases: The releases' manifests, by folder or URL.
        link: The path or URL of the `latest` link to use for all of them. With None, each release's
            own link is looked up, if it has one.
    """
    history, links = functools.cache(history_at), functools.cache(_visible_links)
    entries = []
    for location, manifest in releases.items():
        own = link or _link_of(location, manifest, history, links)
        entries.append(
            Entry(
                location, with_later_checks(location, manifest), own, history(own) if own else None
            )
        )
    return sorted(entries, key=lambda entry: -entry.manifest.created_at)


def _visible_links(folder: str) -> list[str]:
    """Lists the links, such as `latest`, directly in a folder, or none if it cannot be listed."""
    with contextlib.suppress(InputError):  # A folder may allow access but no listing.
        return store_for(folder).links_in(folder)
    return []


def _link_of(
    location: str,
    manifest: Manifest,
    history: Callable[[str], History],
    links: Callable[[str], list[str]],
) -> str | None:
    """Returns the location of the `latest` link that belongs to a release, or None.

    That is the link that `manifest` records, or else one beside `location` that has pointed at the
    release.

    Args:
        history: Returns a link's history. The caller caches it across releases.
        links: Returns the links in a folder, and is cached likewise.
    """
    if link := recorded_link(location, manifest):
        return link
    beside = links(parent_of(location))
    return next((link for link in beside if manifest.id in ids_in(history(link))), None)


def _releases_in(folder: Folder, depth: int) -> Iterator[tuple[str, Manifest]]:
    """Yields the location and manifest of each release in a folder, down to `depth` levels.

    It skips hidden folders, links, and whatever cannot be read.
    """
    if MANIFEST in folder.files:
        with contextlib.suppress(InputError):  # Another program's file of that name.
            if manifest := release_at(folder.label):
                yield link_target(folder.label), manifest
        return
    for name in folder.folders if depth else ():
        if not (name.startswith(".") or os.path.islink(f"{folder.label}/{name}")):  # noqa: PTH114
            with contextlib.suppress(InputError):  # Another user's, or removed just now.
                yield from _releases_in(folder.subfolder(name), depth - 1)


def _open_folder(reference: str) -> Folder:
    """Opens a path or URL as a folder. Raises InputError if it is a file."""
    located = locate(absolute(reference, Path.cwd()))
    if located.file is not None:
        raise InputError(f"{located.label} is neither a recipe nor a folder.")
    return located.folder
