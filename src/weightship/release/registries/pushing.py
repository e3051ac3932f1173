"""Copies releases to a registry, and keeps what the registry serves equal to `latest`.

The registries that follow a `latest` are recorded beside it, in `.NAME.push.json`, so that a
rollback moves them too. They are not taken from a release's own record: that may be anyone's, or
older than the recipe's `push`.
"""

import contextlib
import logging
import shlex
from collections.abc import Iterator
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from weightship.checkpoints.inputs import Inputs
from weightship.errors import CheckFailed, Error, InputError, TransientError
from weightship.progress import Progress
from weightship.recipe.publishing import Publishing, RegistryName
from weightship.release.destinations.lookup import open_latest, release_at
from weightship.release.destinations.store import store_for
from weightship.release.manifest import Manifest
from weightship.release.output import latest_link
from weightship.release.promotion.ordering import compare_checkpoints
from weightship.release.promotion.rules import reason_against_checkpoint
from weightship.release.registries.registry import Registry, open_registry, registry_errors
from weightship.release.scores import verdict_of
from weightship.release.verify import verify_release
from weightship.release.writing import write_file
from weightship.storage.cache_folder import cache_folder
from weightship.storage.locate import locate
from weightship.storage.paths import file_at, local_path
from weightship.storage.text import read_json
from weightship.storage.workspace import workspace

_log = logging.getLogger(__name__)

_BY_RECIPE = TypeAdapter(dict[str, tuple[RegistryName, ...]])


def push_release(
    location: str, destination: str, *, serve: bool = False, link: str | None = None
) -> list[str]:
    """Copies the release at `location` to the registry `destination`, unless that has it already.

    Returns sentences for the user on the outcome.

    Args:
        serve: Whether the registry's readers are then to get this release by default.
        link: The `latest` to name in the command that resumes a failed push.
    """
    with _explaining_failure(destination, _push_instruction(location, destination, link)):
        registry = open_registry(destination)
        manifest = release_at(location) or verify_release(location)[0]  # It raises, and says why.
        notes = [_add_if_missing(registry, location, manifest)]
        return [*notes, f"`{registry.serve(manifest.id)}` serves it."] if serve else notes


def push_if_live_or_private(location: str, destination: str, link: str | None) -> list[str]:
    """Copies a release to the registry `destination`, without making it the default there.

    A public registry gets it only if `link`, the recipe's `latest`, points at it. This is the push
    that a run makes by itself. Returns sentences for the user on the outcome.
    """
    manifest, live = release_at(location), _live_release(link) if link else None
    if manifest and not (live and live[1].id == manifest.id):
        with _explaining_failure(
            destination, "run the recipe again"
        ):  # `push` would make it public.
            registry = open_registry(destination)
            if registry.is_public() and not registry.find(manifest.id):
                when = "once it is promoted" if link else "by `weightship push`"
                return [f"`{destination}` is public, so this release is pushed there only {when}."]
    return push_release(location, destination, link=link)


def serve_unless_older(location: str, destination: str, inputs: Inputs) -> list[str]:
    """Pushes a release as the registry's default, unless its checkpoint is older or worse.

    This is for a recipe with no `latest`. Runs may finish in any order, so the checkpoint is
    compared, as in a promotion, with that of the registry's present default. If it is older, worse
    or of unknown age, the default stays, and only a private registry gets a copy. Returns sentences
    for the user on the outcome.
    """
    manifest = release_at(location) or verify_release(location)[0]
    folder = path.parent if (path := local_path(location)) else cache_folder() / "staging"
    with _explaining_failure(destination, "run the recipe again"):
        registry = open_registry(destination)
        # The lock covers the upload too, since a public repository gets only what it is to serve.
        with workspace(folder, f"serve {destination}"):
            reason = reason_against_checkpoint(
                compare_checkpoints(manifest, registry.served(), inputs)
            )
            if reason is None:
                added = _add_if_missing(registry, location, manifest)
                # Asked again: a run on another host may have got there during the upload.
                reason = reason_against_checkpoint(
                    compare_checkpoints(manifest, registry.served(), inputs)
                )
                if reason is None:
                    return [added, f"`{registry.serve(manifest.id)}` serves it."]
    command = _push_instruction(location, destination, None)
    note = f"`{destination}` was not moved: {reason}. To serve this release there, {command}."
    return [*push_if_live_or_private(location, destination, None), note]


def follow_latest(link: str, destination: str) -> list[str]:
    """Makes the live release the default in the registry `destination`, pushing it if need be.

    The `latest` at `link` is not locked meanwhile, so the work is repeated if its target has
    changed. Returns one sentence for the user, or an empty list if no release is live.
    """
    registry, served, notes = open_registry(destination), None, []
    while (live := _live_release(link)) and live[1].id != served:
        location, manifest = live
        with _explaining_failure(destination, _push_instruction(location, destination, link)):
            _add_if_missing(registry, location, manifest)
            notes = [f"`{registry.serve(manifest.id)}` serves the live release, {manifest.id}."]
        served = manifest.id
    return notes


def followers_of(link: str) -> tuple[str, ...]:
    """Returns the registries, such as hf://ORG/NAME, that are kept in step with a `latest`.

    They are recorded beside `link`, by all the recipes that share it.
    """
    return tuple(dict.fromkeys(each for own in _read_followers(link).values() for each in own))


def record_followers(recipe: Publishing) -> None:
    """Records the recipe's `push` registries in `.NAME.push.json` beside its `latest`.

    A later promotion or rollback then updates them too. Nothing is written if the recipe has no
    `latest`, or if `push` is overridden for this run.
    """
    if (link := latest_link(recipe)) and "push" not in recipe.overridden:
        known = _read_followers(link)
        # A registry belongs to the last recipe that named it, so a renamed recipe can drop it.
        others = {
            name: tuple(each for each in own if each not in recipe.push)
            for name, own in known.items()
        }
        now = {name: own for name, own in (others | {recipe.name: recipe.push}).items() if own}
        if now != known:
            store_for(link).put(_followers_file(link), _BY_RECIPE.dump_json(now))


def _live_release(link: str) -> tuple[str, Manifest] | None:
    """Returns the location and manifest of the live release, or None if no release is live."""
    with open_latest(link) as latest:
        return (latest.target, latest.current) if latest.target and latest.current else None


def _add_if_missing(registry: Registry, location: str, manifest: Manifest) -> str:
    """Verifies a release and adds it, unless the registry has it. Returns a note for the user."""
    if name := registry.find(manifest.id):
        return f"`{name}` has it already."
    with _as_local_folder(location) as folder:
        verified, verdict = verify_release(str(folder))[0], verdict_of(location, manifest)
        if verified.id != manifest.id:
            raise TransientError(f"{location} was replaced just now.")
        _log.info("Pushing %s", location)
        registry.add(folder, verified, verdict.evaluation if verdict else None)
    return f"Pushed to `{registry.find(manifest.id)}`."


@contextlib.contextmanager
def _as_local_folder(location: str) -> Iterator[Path]:
    """Yields a release's folder on a disk, downloading a temporary copy if it lies in a store.

    MLflow uploads only from files. And with a copy, what was verified is also what is sent.
    """
    if path := local_path(location):
        yield path
        return
    with workspace(cache_folder() / "staging", f"push {location}") as scratch:
        files = {name: found.open() for name, found in locate(location).folder.walk().items()}
        progress = Progress("Downloading", sum(file.size for file in files.values()))
        for name, file in files.items():
            write_file(scratch / "release" / name, file, progress)
        with registry_errors():
            yield scratch / "release"


def _push_instruction(location: str, destination: str, link: str | None) -> str:
    """Returns the words "run `weightship push ...`" for this release and registry."""
    words = ["weightship", "push", location, destination, *(["--latest", link] if link else [])]
    return f"run `{shlex.join(words)}`"


@contextlib.contextmanager
def _explaining_failure(destination: str, to_resume: str) -> Iterator[None]:
    """Re-raises an error from the block as "The push to ... failed", with how to resume it.

    A TransientError, CheckFailed or InputError stays of that class.

    Args:
        to_resume: Completes the sentence "To resume, ...".
    """
    try:
        with registry_errors():
            yield
    except Error as explained:
        kinds = (TransientError, CheckFailed, InputError)
        kind = next((each for each in kinds if isinstance(explained, each)), Error)
        # Not chained: a traceback would show signed URLs.
        raise kind(
            f"The push to {destination} failed: {explained}\n"
            f"The release is whole, and so is `latest`. To resume, {to_resume}."
        ) from None


def _followers_file(link: str) -> str:
    """Returns the location of `.NAME.push.json`, which lists the registries that track `link`."""
    folder, _, name = link.rpartition("/")
    return f"{folder}/.{name}.push.json"


def _read_followers(link: str) -> dict[str, tuple[str, ...]]:
    """Returns the registries that are kept in step with the `latest` at `link`, by recipe name.

    They are read from `.NAME.push.json` beside it. Raises InputError if that file is damaged.
    """
    file = file_at(_followers_file(link))
    try:
        return _BY_RECIPE.validate_python(read_json(file)) if file else {}
    except ValidationError:
        raise InputError(
            f"{_followers_file(link)} is damaged.\nRemove it, and run the recipe."
        ) from None
