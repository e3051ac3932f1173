"""Makes a recipe fit for others to see: without local paths, private text or variables' values.

A release records its recipe and the locations of its inputs, and may be published with them.
"""

import os
import re
import typing
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

from pydantic import BaseModel

from weightship.recipe.fields import ModelText, PathText, PatternText, TopLevel
from weightship.recipe.loading import VARIABLE
from weightship.recipe.settings import Recipe
from weightship.storage.text import digest_of


def _path_keys(annotation: Any, key: str = "") -> Iterator[str]:
    """Yields the dotted recipe keys whose values are paths, such as `vocab.chat_template`.

    It searches the type `annotation` recursively. `key` is the dotted key that has this type, or ""
    for the whole recipe.
    """
    if annotation in (PathText, ModelText, PatternText):
        yield key
    elif isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield from _path_keys(field.rebuild_annotation(), f"{key}.{name}".lstrip("."))
    else:
        for argument in typing.get_args(annotation):
            yield from _path_keys(argument, key)


_PATH_KEYS = frozenset(_path_keys(Recipe))
# Prompts may quote customers, and a command or an address may hold a key. A digest still shows a
# change.
_PRIVATE_KEYS = ("verify.prompts", "evaluate.prompts", "evaluate.command", "rollout")


def public_location(location: str, recipe: TopLevel) -> str:
    """Returns a path, Hub id or URL in a form that does not reveal this machine's folders.

    If the recipe's paths use an environment variable, its value in `location` turns back into
    `${NAME}`. A path that is still absolute is made relative to the recipe's folder, if it lies
    there and that folder is deeper than `/home`. Any other absolute path keeps only its last part.
    """
    for variable, value in _variable_values(recipe):
        location = re.sub(rf"(?<![^\W_]){re.escape(value)}(?![^\W_])", variable, location)
    if location.startswith("file://"):
        location = location.removeprefix("file://")
    if not location.startswith(("/", "~")):
        return location
    path = PurePosixPath(location)
    # Relative to a folder as high as / or /home, a path would still reveal nearly all of itself.
    is_near = len(PurePosixPath(recipe.folder).parts) > 2 and path.is_relative_to(recipe.folder)
    return str(path.relative_to(recipe.folder)) if is_near else path.name


def public_settings(value: Any, key: str, recipe: TopLevel) -> Any:
    """Returns a copy of a recipe's settings without private text or local folders, for publishing.

    Prompts, `evaluate.command` and `rollout` are replaced by a digest. Absolute paths are
    shortened, for example to a path from the folder of `recipe`, or to their last part.

    Args:
        value: The recipe as nested dicts and lists, or a part of it.
        key: The dotted key at which `value` stands, or "" for the whole recipe.
    """
    if key in _PRIVATE_KEYS and value:
        return f"withheld, digest {digest_of(value)[:12]}"
    if isinstance(value, dict):
        return {k: public_settings(v, f"{key}.{k}".lstrip("."), recipe) for k, v in value.items()}
    if isinstance(value, list):
        return [public_settings(item, key, recipe) for item in value]
    is_absolute = key in _PATH_KEYS and str(value).startswith(("/", "~", "file://"))
    return public_location(value, recipe) if is_absolute else value


def _variable_values(recipe: TopLevel) -> list[tuple[str, str]]:
    """Returns `("${NAME}", value)` pairs for the environment variables in the recipe's paths.

    A variable has up to three pairs: its value as it is, as a normalised path, and without an
    `@revision`. The longest value comes first, so that it is replaced before any value inside it.
    """
    values = {name: os.environ.get(name, "") for name in _variable_names(recipe.written, "")}
    # Since its expansion, a path may have been normalised, and a Hub id may have lost its revision.
    pairs = {
        (f"${{{name}}}", form.rstrip("/"))
        for name, value in values.items()
        for form in (value, os.path.normpath(os.path.expanduser(value)), value.partition("@")[0])  # noqa: PTH111
    }
    return sorted((pair for pair in pairs if pair[1].strip(".")), key=lambda p: (-len(p[1]), p))


def _variable_names(value: Any, key: str) -> Iterator[str]:
    """Yields the NAME of each `${NAME}` in the paths of an unexpanded recipe.

    `value` is the part of the recipe at the dotted `key`, or all of it if `key` is "". Settings
    that are not paths are skipped.
    """
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _variable_names(inner, f"{key}.{name}".lstrip("."))
    elif isinstance(value, list):
        for item in value:
            yield from _variable_names(item, key)
    elif key in _PATH_KEYS:
        yield from (name for escaped, name in VARIABLE.findall(str(value)) if not escaped)


def reveals_a_variable(link: str | None, recipe: TopLevel) -> bool:
    """Tells whether `link` may give away the value of a `${NAME}` in the recipe's `latest`.

    It may if it contains that value, or shares a path component with it other than `..` and
    `latest`. A link that is made of only those two reveals nothing.

    `link` is the relative path from the release to its `latest` link, which the release would
    record, or None if there is no link.
    """
    parts = set((link or "").split("/")) - {"", "..", "latest"}
    values = [
        os.environ.get(n, "") for n in _variable_names(recipe.written.get("latest"), "latest")
    ]
    return any(parts & set(value.split("/")) or value in (link or "") for value in values if parts)
