"""The task that copies a release to a registry, and the rules for calling it."""

import os
from collections.abc import Iterable
from pathlib import Path

from weightship.checkpoints.inputs import Inputs
from weightship.errors import Error, InputError
from weightship.references import absolute
from weightship.release.destinations.latest import live_at
from weightship.release.manifest import Release
from weightship.release.promotion.catalogue import find_entry
from weightship.release.registries.pushing import (
    follow_latest,
    offer_release,
    push_release,
    serve_unless_older,
)
from weightship.tasks._step import step


@step("push", "push {destination}")
def push(
    release: Release | str | os.PathLike[str],
    destination: str,
    *,
    latest: str | os.PathLike[str] | None = None,
) -> list[str]:
    """Copies a release to hf://ORG/NAME or models:/NAME, as `weightship push` does. Returns notes.

    The registry serves it if it is live, or has no `latest` and is neither held nor a trial.

    Args:
        release: Also its id, the start of that, or its checkpoint's name.
        latest: The link. By default it is that of the release's recipe.
    """
    entry = find_entry(os.fspath(release.path if isinstance(release, Release) else release))
    link = absolute(os.fspath(latest), Path.cwd()) if latest else entry.link
    if link is None:
        # A link that a variable named is not recorded, and a copy has left its link behind.
        if entry.manifest.recipe.get("latest"):
            raise InputError(f"{entry.place} has a `latest` elsewhere.\nName it with --latest.")
        is_fit = entry.state != "held" and not entry.manifest.trial
        return push_release(entry.place, destination, serve=is_fit)
    notes, live = push_release(entry.place, destination, link=link), live_at(link)
    if live and live.id == entry.manifest.id:
        return [*notes, *follow_latest(link, destination)]
    return [*notes, f"It is not served there, since `{link}` does not point at it."]


@step("push", "push {destination}")
def push_and_follow(
    place: str, destination: str, link: str | None, inputs: Inputs | None
) -> list[str]:
    """Pushes a release to one registry, as `push_everywhere` says."""
    if link:
        return [*offer_release(place, destination, link), *follow_latest(link, destination)]
    if inputs:
        return serve_unless_older(place, destination, inputs)
    return offer_release(place, destination, None)


def push_everywhere(
    place: str, destinations: Iterable[str], link: str | None, inputs: Inputs | None = None
) -> tuple[str, ...]:
    """Pushes a release to each registry. One that is down does not keep the others behind.

    Args:
        link: The registries serve what this points at.
        inputs: With no link, those of a run whose release is fit to be served.
    """
    notes, errors = [], []
    for destination in destinations:
        try:
            notes += push_and_follow(place, destination, link, inputs)
        except Error as error:
            errors.append(error)
    if errors:
        raise type(errors[0])("\n".join(map(str, errors)))
    return tuple(notes)
