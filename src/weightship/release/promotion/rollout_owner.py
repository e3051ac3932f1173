"""Records that a `latest` has a rollout, and finds the recipe whose command a promotion may run.

`.NAME.rollout.json`, beside the link, holds only the recipe's name. Whoever can publish can write
there, so neither a command nor the path of a recipe is ever taken from it, or from a release.
"""

from pathlib import Path

from pydantic import ValidationError

from weightship.errors import InputError
from weightship.recipe.publishing import Publishing
from weightship.references import parent_of
from weightship.release.destinations.store import store_for
from weightship.release.manifest import Record
from weightship.release.output import latest_link
from weightship.release.promotion.catalogue import recipes_in_working_folder
from weightship.storage.paths import file_at, resolve_links
from weightship.storage.release_files import MANIFEST
from weightship.storage.text import read_json


class _Owner(Record):
    """The content of `.NAME.rollout.json`. `recipe` is None once that has dropped its rollout."""

    recipe: str | None = None


def rollout_owner(link: str) -> str | None:
    """Returns the name of the recipe that rolls out the `latest` at `link`, or None if none does.

    Raises InputError if the record is damaged.
    """
    file = file_at(_owner_file(link))
    try:
        return _Owner.model_validate(read_json(file)).recipe if file else None
    except (ValidationError, InputError):
        raise InputError(
            f"{_owner_file(link)} is damaged.\nRemove it, and run the recipe."
        ) from None


def record_rollout_owner(recipe: Publishing) -> None:
    """Records beside the recipe's `latest` that the recipe has a rollout, or no longer has one.

    The link belongs to the last recipe that named a rollout for it. An override removes nothing.
    """
    if not ((link := latest_link(recipe)) and recipe.has_own_latest):
        return
    known = owner = rollout_owner(link)
    if recipe.rollout:
        owner = recipe.name
    elif known == recipe.name and "rollout" not in recipe.overridden:
        owner = None
    if owner != known:
        store_for(link).put(_owner_file(link), _Owner(recipe=owner).model_dump_json().encode())


def recipe_for_link(link: str, release: str, named: Publishing | None) -> Publishing | None:
    """Returns the recipe by which a person's move of `link` to the location `release` goes.

    That is the `named` one, if the link is its `latest`, or else the working folder's one recipe
    that rolls out this link. None means that nothing is known to roll it out.

    Raises:
        InputError: The link has a rollout, and its recipe is neither of those.
    """
    if named and _is_latest_of(named, link):
        return named
    owner = rollout_owner(link)
    nearby = [] if _works_among_releases(release) else recipes_in_working_folder()
    found = [each for each in nearby if each.rollout and _is_latest_of(each, link)]
    found = [each for each in found if each.name == owner] or found
    if len(found) == 1:
        return found[0]
    if not (owner or found):
        return None
    raise InputError(
        f"{link} was not moved: the recipe {owner or found[0].name} rolls it out, and only a "
        "recipe's file can name that command.\n"
        "Name the file, as in `weightship rollback FILE` or `weightship promote RELEASE --recipe "
        "FILE`. Or add --no-rollout, which leaves the rollout to the recipe's next run."
    )


def _is_latest_of(recipe: Publishing, link: str) -> bool:
    """Tells whether `link` is the recipe's `latest`, by whichever path its folder is reached."""
    own = latest_link(recipe)
    return own is not None and _in_real_folder(own) == _in_real_folder(link)


def _in_real_folder(link: str) -> str:
    """Returns a link's location with the symbolic links above it resolved, but not itself."""
    return f"{resolve_links(parent_of(link) or '/')}/{link.rpartition('/')[2]}"


def _works_among_releases(release: str) -> bool:
    """Tells whether the working folder lies in a release, or in the folder that holds `release`.

    A YAML file there may have come with a checkpoint, or from anyone who can publish.
    """
    here = Path.cwd()
    return here.is_relative_to(parent_of(resolve_links(release))) or any(
        (folder / MANIFEST).exists() for folder in (here, *here.parents)
    )


def _owner_file(link: str) -> str:
    """Returns the location of `.NAME.rollout.json`, which names the recipe that rolls it out."""
    folder, _, name = link.rpartition("/")
    return f"{folder}/.{name}.rollout.json"
