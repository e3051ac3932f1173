"""Copies releases to a registry, and keeps what it serves equal to `latest`."""

import contextlib
import logging
import shlex
from collections.abc import Iterator
from pathlib import Path

from weightship.checkpoints.inputs import Inputs
from weightship.errors import CheckFailed, Error, InputError, TransientError
from weightship.release.destinations.latest import open_latest
from weightship.release.destinations.published import release_at
from weightship.release.manifest import Manifest
from weightship.release.promotion.ordering import contest
from weightship.release.promotion.rules import reason_in_the_checkpoints
from weightship.release.registries.client_errors import registry_errors
from weightship.release.registries.registry import Registry, open_registry
from weightship.release.scores import verdict_of
from weightship.release.verify import verify_release
from weightship.release.writing import write_file
from weightship.storage.cache_folder import cache_folder
from weightship.storage.locate import locate
from weightship.storage.places import local_path
from weightship.storage.workspace import workspace

_log = logging.getLogger(__name__)


def push_release(
    place: str, destination: str, *, serve: bool = False, link: str | None = None
) -> list[str]:
    """Returns notes. With `serve`, the registry's readers get this release by default.

    `link` goes into the command that resumes a failed push.
    """
    with _explained(destination, _push_command(place, destination, link)):
        registry = open_registry(destination)
        manifest = release_at(place) or verify_release(place)[0]  # That says what is wrong.
        notes = [_added(registry, place, manifest)]
        return [*notes, f"`{registry.serve(manifest.id)}` serves it."] if serve else notes


def offer_release(place: str, destination: str, link: str | None) -> list[str]:
    """Pushes a release that nobody named, without serving it. It goes public only if it is live."""
    manifest, live = release_at(place), _live(link) if link else None
    if manifest and not (live and live[1].id == manifest.id):
        with _explained(destination, "run the recipe again"):  # `push` would make it public.
            registry = open_registry(destination)
            if registry.is_public() and not registry.find(manifest.id):
                when = "once it is promoted" if link else "by `weightship push`"
                return [f"`{destination}` is public, so this release is pushed there only {when}."]
    return push_release(place, destination, link=link)


def serve_unless_older(place: str, destination: str, inputs: Inputs) -> list[str]:
    """Pushes a release that has no `latest`, and serves it unless a newer checkpoint is served.

    Runs may finish in any order, and the registry alone knows what it serves.
    """
    manifest = release_at(place) or verify_release(place)[0]
    folder = path.parent if (path := local_path(place)) else cache_folder() / "staging"
    with _explained(destination, "run the recipe again"):
        registry = open_registry(destination)
        # Held while it uploads too, since a public repository gets only what it is to serve.
        with workspace(folder, f"serve {destination}"):
            reason = reason_in_the_checkpoints(contest(manifest, registry.served(), inputs))
            if reason is None:
                added = _added(registry, place, manifest)
                # Asked again: a run on another host may have got there during the upload.
                reason = reason_in_the_checkpoints(contest(manifest, registry.served(), inputs))
                if reason is None:
                    return [added, f"`{registry.serve(manifest.id)}` serves it."]
    command = _push_command(place, destination, None)
    note = f"`{destination}` was not moved: {reason}. To serve this release there, {command}."
    return [*offer_release(place, destination, None), note]


def follow_latest(link: str, destination: str) -> list[str]:
    """No lock spans both, so it looks at `latest` again afterwards."""
    registry, served, notes = open_registry(destination), None, []
    while (live := _live(link)) and live[1].id != served:
        place, manifest = live
        with _explained(destination, _push_command(place, destination, link)):
            _added(registry, place, manifest)
            notes = [f"`{registry.serve(manifest.id)}` serves the live release, {manifest.id}."]
        served = manifest.id
    return notes


def _live(link: str) -> tuple[str, Manifest] | None:
    with open_latest(link) as latest:
        return (latest.target, latest.current) if latest.target and latest.current else None


def _added(registry: Registry, place: str, manifest: Manifest) -> str:
    if name := registry.find(manifest.id):
        return f"`{name}` has it already."
    with _on_a_disk(place) as folder:
        verified, verdict = verify_release(str(folder))[0], verdict_of(place, manifest)
        if verified.id != manifest.id:
            raise TransientError(f"{place} was replaced just now.")
        _log.info("Pushing %s", place)
        registry.add(folder, verified, verdict.evaluation if verdict else None)
    return f"Pushed to `{registry.find(manifest.id)}`."


@contextlib.contextmanager
def _on_a_disk(place: str) -> Iterator[Path]:
    """MLflow uploads only from files. With a copy, what was verified is also what is sent."""
    if path := local_path(place):
        yield path
        return
    with workspace(cache_folder() / "staging", f"push {place}") as scratch:
        for name, found in locate(place).folder.walk().items():
            write_file(scratch / "release" / name, found.open())
        with registry_errors():
            yield scratch / "release"


def _push_command(place: str, destination: str, link: str | None) -> str:
    words = ["weightship", "push", place, destination, *(["--latest", link] if link else [])]
    return f"run `{shlex.join(words)}`"


@contextlib.contextmanager
def _explained(destination: str, to_resume: str) -> Iterator[None]:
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
