"""The Python API: `weightship.run`, `verify`, `promote` and `rollback`. None needs Prefect.

The commands `promote` and `rollback` call these functions. `weightship run --direct` does not:
it loads its recipe itself, and calls `pipeline.make_release`.
"""

import os
import signal
from pathlib import Path

from weightship.flows.by_hand import move_by_hand
from weightship.flows.events import announce_promotion
from weightship.flows.pipeline import make_release
from weightship.interrupts import interruptible
from weightship.recipe.loading import RecipeSource, load_recipe
from weightship.references import HUB_SCHEME, absolute
from weightship.release import keys
from weightship.release.manifest import Check, Release
from weightship.release.promotion.catalogue import recipe_at
from weightship.release.promotion.promote import Promotion
from weightship.tasks.publishing import promote_by_hand, roll_back

Location = str | os.PathLike[str]


def run(recipe: RecipeSource, *, dry_run: bool = False, promote: bool = True) -> Release:
    """Makes the release that a recipe describes, or finds it up to date.

    Args:
        recipe: The path of a YAML file, or a mapping with the same keys.
        dry_run: Check the inputs and say what would change, but write nothing.
        promote: If False, the release is published, but `latest` is left alone.

    Returns:
        The release, with its `status`, `state`, `path`, `id` and `checks`.

    Raises:
        weightship.Error: For every expected failure. No partial release is left behind.
        KeyboardInterrupt: On Ctrl-C. If the release was already going into place, the run has first
            finished, and moved `latest`. A rollout is then left to the next run.
    """
    with interruptible(signal.SIGINT):
        loaded = load_recipe(recipe).model_copy(update={"promote": promote})
        return make_release(loaded, dry_run=dry_run)


def verify(
    release: Release | Location,
    *,
    public_key: Location | None = None,
    server: str | None = None,
    model: str | None = None,
) -> tuple[Check, ...]:
    """Checks that a release is whole and unchanged, as `weightship verify` does.

    Args:
        release: The release, or its folder or URL. Every file is read back.
        public_key: A PEM file. The release must be signed with this key.
        server: The URL of an OpenAI-compatible server, which must answer like the release.
        model: The model's name on that server, if it serves several.

    Returns:
        The checks that were made.

    Raises:
        weightship.CannotTell: If the server's answers do not decide. It is a CheckFailed.
        weightship.CheckFailed: If anything is changed, missing or extra, or if the release was not
            signed with `public_key`; or if the server runs something else.
    """
    from weightship.checks.server.check import check_server
    from weightship.checks.server.findings import error_for
    from weightship.release.verify import verify_release

    key = None if public_key is None else keys.load_public_key(os.fspath(public_key))
    manifest, checks = verify_release(_absolute_location(release), key)
    findings = (
        [] if server is None else check_server(_absolute_location(release), manifest, server, model)
    )
    if error := error_for(findings):
        raise error
    return (*checks, *(Check.model_validate(each, from_attributes=True) for each in findings))


def promote(
    release: Release | Location,
    *,
    recipe: Location | None = None,
    latest: Location | None = None,
    reason: str | None = None,
    rollout: bool = True,
) -> Promotion:
    """Verifies a release and points `latest` at it, as `weightship promote` does.

    Args:
        release: The release, its folder or URL, its id or a prefix of the id, or its checkpoint's
            name.
        recipe: The recipe's file, or the folder, in whose releases to look for an id or a name. A
            recipe's `rollout` is used too; by default, that of a recipe in the working folder.
        latest: The link to move. By default it is the `latest` of the release's recipe.
        reason: Goes into the link's history.
        rollout: If False, the recipe's next run does the rollout.

    Returns:
        Where the link points now and pointed before, and whether it has moved.
    """
    with interruptible(signal.SIGINT):
        wanted = os.fspath(release.path if isinstance(release, Release) else release)
        link, within = (_absolute_location(each) if each else None for each in (latest, recipe))
        return move_by_hand(
            lambda check: promote_by_hand(wanted, link, reason, within=within, before_move=check),
            recipe_at(within) if within else None,
            announce=announce_promotion,
            rollout=rollout,
        )


def rollback(recipe: Location, *, reason: str | None = None, rollout: bool = True) -> Promotion:
    """Moves `latest` back to the release that was live before, as `weightship rollback` does.

    Args:
        recipe: The recipe's file, its `latest`, or the folder of its releases.
        reason: Goes into the link's history.
        rollout: If False, the recipe's next run does the rollout.
    """
    with interruptible(signal.SIGINT):
        location = _absolute_location(recipe)
        return move_by_hand(
            lambda check: roll_back(location, reason, before_move=check),
            recipe_at(location),
            announce=announce_promotion,
            rollout=rollout,
        )


def _absolute_location(location: Release | Location) -> str:
    """Returns a release's or a path's location as an absolute path. A URL stays a URL."""
    text = os.fspath(location.path if isinstance(location, Release) else location)
    return text if text.startswith(HUB_SCHEME) else absolute(text, Path.cwd())
