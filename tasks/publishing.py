"""The tasks that end a run: they publish a release, move `latest`, and push to registries."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from weightship.checkpoints.inputs import Inputs
from weightship.errors import Error, InputError
from weightship.recipe.loading import from_arguments
from weightship.recipe.publishing import Publishing, Sign
from weightship.references import absolute
from weightship.release.destinations.lookup import live_at
from weightship.release.manifest import Release, not_run, with_kind
from weightship.release.promotion import promote, retention
from weightship.release.promotion.catalogue import find_entry
from weightship.release.publish import check_signing_key, publish_staged
from weightship.release.registries.pushing import (
    follow_latest,
    push_if_live_or_private,
    push_release,
    serve_unless_older,
)
from weightship.release.staged import Staged
from weightship.tasks._step import step


@step("publish")
def publish(
    staged: Staged, *, sign: Sign | Mapping[str, Any] | None = None, overwrite: bool = False
) -> Release:
    """Writes the manifest, and puts the staged release at its output, whole or not at all.

    If `verify_behaviour` was skipped, the manifest records that check as not run.

    Args:
        staged: What `verify_hashes` or a later task returned.
        sign: The recipe's `sign` section, to sign the release.
        overwrite: Replace an earlier release at the output.

    Raises:
        CheckFailed: The folder has changed since `verify_hashes`.
    """
    staged.require_verified("publish")
    assert staged.inputs is not None
    key = None if sign is None else from_arguments(Sign, sign, "publish's sign")
    recipe = staged.recipe.model_copy(update={"sign": key, "overwrite": overwrite})
    check_signing_key(recipe, staged.inputs)
    if staged.plan and not any(check.kind == "behaviour" for check in staged.manifest.checks):
        skipped = not_run("behaviour", "verify_behaviour was not called")
        staged = staged.with_added(checks=with_kind([skipped], "behaviour"))
    release = publish_staged(staged.replace(recipe=recipe))
    return release.model_copy(update={"checkpoint": staged.manifest.origin.location})


# These three move `latest`: by the recipe's rules, or by a person's choice.
promote_latest = step("promote-latest")(promote.promote_latest)
promote_by_hand = step("promote-by-hand")(promote.promote_by_hand)
roll_back = step("roll-back")(promote.roll_back)


@step("remove-expired")
def remove_expired(recipe: Publishing, release: Release) -> tuple[str, ...]:
    """Deletes the recipe's releases beyond `keep`, as promote-latest does, and returns notes."""
    return tuple(retention.remove_expired(recipe, release))


@step("push", "push {destination}")
def push(
    release: Release | str | os.PathLike[str],
    destination: str,
    *,
    latest: str | os.PathLike[str] | None = None,
) -> list[str]:
    """Verifies a release and copies it to a registry, as `weightship push` does.

    The release becomes the registry's default if it is live or, where its recipe has no `latest`,
    if it is neither held nor a trial. A trial is a release whose run overrode what the recipe
    builds.

    Args:
        release: The release, its folder or URL, its id or the start of that, or its checkpoint's
            name.
        destination: hf://ORG/NAME for the Hub, or models:/NAME for MLflow.
        latest: The link that says which release is live. By default it is that of the release's
            recipe.

    Returns:
        Sentences that say what was pushed, and what the registry serves.
    """
    entry = find_entry(os.fspath(release.path if isinstance(release, Release) else release))
    link = absolute(os.fspath(latest), Path.cwd()) if latest else entry.link
    if link is None:
        # A link that a variable named is not recorded, and a copy has left its link behind.
        if entry.manifest.recipe.get("latest"):
            raise InputError(f"{entry.location} has a `latest` elsewhere.\nName it with --latest.")
        may_serve = entry.state != "held" and not entry.manifest.trial
        return push_release(entry.location, destination, serve=may_serve)
    notes, live = push_release(entry.location, destination, link=link), live_at(link)
    if live and live.id == entry.manifest.id:
        return [*notes, *follow_latest(link, destination)]
    return [*notes, f"It is not served there, since `{link}` does not point at it."]


@step("push", "push {destination}")
def push_and_follow(
    location: str, destination: str, link: str | None, inputs: Inputs | None
) -> list[str]:
    """Pushes the release at `location` to one registry, and updates the default release there.

    If `link`, the path of `latest`, is given, the live release becomes the default. Otherwise, if
    the run's `inputs` are given, this release does, unless its checkpoint is older or worse than
    the default's. If both are None, the default stays. A public registry gets only a release that
    is to be its default. Returns notes on what was done.
    """
    if link:
        return [
            *push_if_live_or_private(location, destination, link),
            *follow_latest(link, destination),
        ]
    if inputs:
        return serve_unless_older(location, destination, inputs)
    return push_if_live_or_private(location, destination, None)


def push_everywhere(
    location: str, destinations: Iterable[str], link: str | None, inputs: Inputs | None = None
) -> tuple[str, ...]:
    """Pushes a release to each registry, and returns notes on what was done.

    A registry that fails does not hold up the others: weightship's errors are raised together at
    the end.

    Args:
        location: The release's folder or URL.
        destinations: The registries' addresses.
        link: The `latest` link, whose release becomes each registry's default.
        inputs: The run's inputs, given if this release may become the default where there is no
            `link`.
    """
    notes, errors = [], []
    for destination in destinations:
        try:
            notes += push_and_follow(location, destination, link, inputs)
        except Error as error:
            errors.append(error)
    if errors:
        raise type(errors[0])("\n".join(map(str, errors)))
    return tuple(notes)
