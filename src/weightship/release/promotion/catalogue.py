"""The releases of a recipe or in a folder: where each stands, and what people call it."""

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
from weightship.release.destinations.latest import history_at, recorded_link
from weightship.release.destinations.published import release_at, releases_of
from weightship.release.destinations.store import store_for
from weightship.release.evaluation import Evaluation
from weightship.release.manifest import Manifest, State
from weightship.release.output import latest_link
from weightship.release.promotion.history import History, ids_in
from weightship.release.promotion.states import state_of
from weightship.release.scores import Verdict, verdict_of
from weightship.release.unproven import with_later_checks
from weightship.storage.folders import Folder
from weightship.storage.locate import locate
from weightship.storage.places import link_target, real_place
from weightship.storage.release_files import CHECKSUMS, MANIFEST

MIN_PREFIX = 4
_DEPTH = 3  # As in releases/{name}/{step}/{id}.


@dataclass(frozen=True)
class Entry:
    """A release, with the `latest` that serves it or would. `history` is None if it has none."""

    place: str
    manifest: Manifest
    link: str | None
    history: History | None

    @functools.cached_property
    def verdict(self) -> Verdict | None:
        return verdict_of(self.place, self.manifest)

    @property
    def evaluation(self) -> Evaluation | None:
        return self.verdict.evaluation if self.verdict else None

    @property
    def state(self) -> State:
        return state_of(self.manifest, self.evaluation, self.history)


def entries_of(reference: str) -> list[Entry]:
    """Those of a recipe's file, or in a folder or under a prefix. The newest comes first."""
    if is_recipe(reference) or Path(reference).is_file():
        return entries_of_recipe(load_recipe(reference))
    return _entries(dict(_releases_in(_folder(reference), _DEPTH)), None)


def entries_of_recipe(recipe: Publishing) -> list[Entry]:
    return _entries(releases_of(recipe), latest_link(recipe))


def entries_beside(entry: Entry) -> list[Entry]:
    """The releases that its recipe is likely to have made, itself among them."""
    root = parent_of(entry.place)
    if entry.link and entry.place.startswith(f"{parent_of(entry.link)}/"):
        root = parent_of(entry.link)
    try:
        return _entries(dict(_releases_in(_folder(root), 2)), entry.link)
    except InputError:  # A folder that may be passed but not listed.
        return [entry]


def find_entry(wanted: str, within: str | None = None) -> Entry:
    """By folder, URL or link; or by a name among the releases `within` a recipe or folder.

    By default those are the ones in the folder before the name, or else of the recipes here.
    """
    if within is None and is_release(wanted):
        place = link_target(_folder(wanted).label)
        manifest = release_at(place)
        if manifest is None:
            raise InputError(f"The {MANIFEST} of {place} cannot be read. `verify` says why.")
        return _entries({place: manifest}, None)[0]
    if within is not None:
        return named(entries_of(within), wanted, within)
    folder, slash, name = wanted.rstrip("/").rpartition("/")
    entries = entries_of(folder) if folder else [] if slash else _entries_here()
    if not (entries or slash):
        raise InputError(
            f"{wanted} is not a release, and there are none here to look it up among.\n"
            "Name their recipe or folder with --recipe."
        )
    if not entries:
        label = locate(absolute(wanted, Path.cwd())).label
        raise InputError(f"{label} is not a release: it has no {MANIFEST}.")
    return named(entries, name, folder or "This folder")


def entry_to_show(wanted: str, within: str | None) -> Entry:
    """As `find_entry`. A recipe's file means its live release, or else its newest."""
    if not is_recipe(wanted):
        return find_entry(wanted, within)
    entries = entries_of(wanted)
    if not entries:
        raise InputError(f"{wanted} has made no release yet.")
    return next((entry for entry in entries if entry.state == "live"), entries[0])


def is_release(reference: str) -> bool:
    """Whole or damaged."""
    try:
        location = locate(absolute(reference, Path.cwd()))
    except InputError:
        return False
    return location.file is None and bool({MANIFEST, CHECKSUMS} & set(location.folder.files))


def named(entries: list[Entry], wanted: str, owner: str) -> Entry:
    """By its id or the start of that, its folder, or its checkpoint's name."""
    name = wanted.rstrip("/")
    found = [
        entry
        for entry in entries
        if name in (entry.manifest.id, entry.manifest.origin.name, entry.place.rpartition("/")[2])
        or ("/" in name and real_place(name) == real_place(entry.place))
    ] or [
        entry
        for entry in entries
        if (len(name) >= MIN_PREFIX and entry.manifest.id.startswith(name))
        or _ends_alike(name, entry.manifest.origin.location)
    ]
    if len(found) == 1:
        return found[0]
    choices = listed(f"{each.place}, of {each.manifest.origin.name}" for each in found or entries)
    raise InputError(
        f"{owner} has {'several releases' if found else 'no release'} called {wanted!r}.\n"
        + (f"Name one of:{choices}" if choices else "It has none yet.")
    )


def _ends_alike(name: str, location: str) -> bool:
    """A run's title ends with the checkpoint's path, of which a release may record less."""
    parts = ([part for part in each.split("/") if part != ".."][::-1] for each in (name, location))
    return bool(name.strip("./")) and all(one == other for one, other in zip(*parts, strict=False))


def _entries_here() -> list[Entry]:
    found: dict[str, Entry] = {}
    for path in sorted(Path.cwd().iterdir()):
        if is_recipe(str(path)):
            with contextlib.suppress(InputError):  # Not every YAML file is a recipe.
                for entry in entries_of(str(path)):
                    if found.setdefault(entry.place, entry).link != entry.link:
                        # Two recipes with a link each: the release's own record decides.
                        found[entry.place] = _entries({entry.place: entry.manifest}, None)[0]
    return list(found.values()) or entries_of(".")


def _entries(releases: Mapping[str, Manifest], link: str | None) -> list[Entry]:
    history, links = functools.cache(history_at), functools.cache(_visible_links)
    entries = []
    for place, manifest in releases.items():
        own = link or _link_of(place, manifest, history, links)
        entries.append(
            Entry(place, with_later_checks(place, manifest), own, history(own) if own else None)
        )
    return sorted(entries, key=lambda entry: -entry.manifest.created_at)


def _visible_links(folder: str) -> list[str]:
    with contextlib.suppress(InputError):  # A folder may be passed but not listed.
        return store_for(folder).links_in(folder)
    return []


def _link_of(
    place: str,
    manifest: Manifest,
    history: Callable[[str], History],
    links: Callable[[str], list[str]],
) -> str | None:
    """The one that it records, or else one beside it that has served it."""
    if link := recorded_link(place, manifest):
        return link
    beside = links(parent_of(place))
    return next((link for link in beside if manifest.id in ids_in(history(link))), None)


def _releases_in(folder: Folder, depth: int) -> Iterator[tuple[str, Manifest]]:
    if MANIFEST in folder.files:
        with contextlib.suppress(InputError):  # Another program's file of that name.
            if manifest := release_at(folder.label):
                yield link_target(folder.label), manifest
        return
    for name in folder.folders if depth else ():
        if not (name.startswith(".") or os.path.islink(f"{folder.label}/{name}")):  # noqa: PTH114
            with contextlib.suppress(InputError):  # Another user's, or removed just now.
                yield from _releases_in(folder.subfolder(name), depth - 1)


def _folder(reference: str) -> Folder:
    location = locate(absolute(reference, Path.cwd()))
    if location.file is not None:
        raise InputError(f"{location.label} is neither a recipe nor a folder.")
    return location.folder
