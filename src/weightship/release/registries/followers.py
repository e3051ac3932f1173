"""The registries that follow a `latest`, noted beside it, so that a rollback moves them too.

They are not taken from a release's own record: that may be anyone's, or older than the `push`.
"""

from pydantic import TypeAdapter, ValidationError

from weightship.errors import InputError
from weightship.recipe.publishing import Publishing, RegistryName
from weightship.release.destinations.store import store_for
from weightship.release.output import latest_link
from weightship.storage.places import file_at
from weightship.storage.text import read_json

_BY_RECIPE = TypeAdapter(dict[str, tuple[RegistryName, ...]])


def followers_of(link: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(each for own in _read(link).values() for each in own))


def note_followers(recipe: Publishing) -> None:
    """A `push` that holds for one run only leaves the note as it is."""
    if (link := latest_link(recipe)) and "push" not in recipe.overridden:
        known = _read(link)
        # A registry is its last recipe's, so that a renamed recipe can still stop pushing to it.
        others = {
            name: tuple(each for each in own if each not in recipe.push)
            for name, own in known.items()
        }
        now = {name: own for name, own in (others | {recipe.name: recipe.push}).items() if own}
        if now != known:
            store_for(link).put(_note(link), _BY_RECIPE.dump_json(now))


def _note(link: str) -> str:
    folder, _, name = link.rpartition("/")
    return f"{folder}/.{name}.push.json"


def _read(link: str) -> dict[str, tuple[str, ...]]:
    file = file_at(_note(link))
    try:
        return _BY_RECIPE.validate_python(read_json(file)) if file else {}
    except ValidationError:
        raise InputError(f"{_note(link)} is damaged.\nRemove it, and run the recipe.") from None
