"""Turns a YAML file or a mapping, with a run's overrides, into validated settings."""

import contextlib
import difflib
import os
import re
import typing
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from weightship.errors import InputError, listed
from weightship.recipe.commands import only_a_file_names, words_of_one_command
from weightship.recipe.fields import CommandLineText, Settings
from weightship.recipe.settings import Recipe, Verify
from weightship.recipe.yaml_text import MAX_NESTING, MAX_YAML_BYTES, parse_yaml
from weightship.references import absolute
from weightship.storage.files import LocalFile
from weightship.storage.text import read_text

VARIABLE = re.compile(r"(\$?)\$\{([A-Za-z_]\w*)\}")

Model = TypeVar("Model", bound=BaseModel)
RecipeSource = str | os.PathLike[str] | Mapping[str, Any]


def load_recipe(source: RecipeSource, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Reads and validates a recipe from a YAML file or a mapping.

    For a file, relative paths start at the file's folder, and the default name is the file's stem.
    For a mapping, they start at the working folder, and the default name is "release".

    Args:
        overrides: Values that replace the recipe's, by dotted key, such as `serving.dtype`.
    """
    if isinstance(source, Mapping):
        return parse_recipe(source, Path.cwd(), "release", overrides, label="The recipe")
    path = Path(absolute(os.fspath(source), Path.cwd()))
    recipe = parse_recipe(read_yaml_file(path), path.parent, path.stem, overrides, label=str(path))
    return recipe.model_copy(update={"is_from_a_file": True})


def is_recipe(reference: str) -> bool:
    """Tells whether a command's argument names a recipe: a .yaml or .yml path that is no folder."""
    return reference.lower().endswith((".yaml", ".yml")) and not Path(reference).is_dir()


def read_yaml_file(path: Path) -> Any:
    """Reads a YAML file of up to 1 MiB into dicts, lists, strings and None.

    Numbers and booleans stay strings. Raises InputError if the file is invalid or too large.
    """
    return parse_yaml(read_text(LocalFile(path), MAX_YAML_BYTES), str(path))


def parse_recipe(
    written: Any,
    folder: Path,
    default_name: str,
    overrides: Mapping[str, Any] | None = None,
    *,
    label: str,
) -> Recipe:
    """Applies a run's overrides to a parsed recipe, and validates the result as a `Recipe`.

    The returned recipe also records which top-level keys the overrides really changed, in
    `overridden`, and which of those weaken a check, in `weakened`. To find that out, the recipe is
    validated again without each key's overrides.

    Args:
        written: The recipe as it was parsed from YAML, or as a caller gave it.
        folder: Where its relative paths start.
        default_name: Its name, if it has no `name` key.
        overrides: Values that replace the recipe's, by dotted key.
        label: What error messages call the recipe.

    Raises:
        InputError: The recipe is not valid, or an override sets a command.
    """
    if not isinstance(written, Mapping):
        raise InputError(f"{label} must hold keys such as `checkpoint:` and `output:`.")
    overrides = overrides or {}
    for section in ("evaluate", "rollout"):
        if any(_sets_command(section, *override) for override in overrides.items()):
            raise InputError(only_a_file_names(section))

    def with_overrides(keys: Iterable[str]) -> Recipe:
        """Validates the recipe with only the overrides of these dotted keys applied."""
        content = _map_text(written, lambda text: text)
        for key in keys:
            _set_dotted_key(content, key, _map_text(overrides[key], lambda text: text))
        if reserved := [k for k in content if getattr(Recipe.model_fields.get(k), "exclude", None)]:
            raise InputError(f"{label} is not valid:\n  {reserved[0]}: unknown key")
        named = _with_rollout_in_words(content) | {"name": content.get("name") or default_name}
        source = {"written": content, "folder": str(folder)}
        return validate(Recipe, named, folder, label).model_copy(update=source)

    def without(section: str) -> Recipe | None:
        """Returns the recipe without the overrides under `section`, or None if that is invalid."""
        try:
            return with_overrides(k for k in overrides if k.partition(".")[0] != section)
        except InputError:  # The recipe cannot do without this override.
            return None

    recipe = with_overrides(overrides)
    originals = {
        section: without(section) for section in (key.partition(".")[0] for key in overrides)
    }
    overridden = [
        section
        for section, original in originals.items()
        if original is None or getattr(original, section) != getattr(recipe, section)
    ]
    weakened = [
        section for section in overridden if _is_weakened(section, originals[section], recipe)
    ]
    return recipe.model_copy(update={"overridden": tuple(overridden), "weakened": tuple(weakened)})


def _with_rollout_in_words(written: dict[str, Any]) -> dict[str, Any]:
    """Returns a recipe with its `rollout.command` split into words, if that is one string.

    This comes before `${NAME}` is expanded, so that a value with spaces or quotes stays as it is.
    """
    rollout = written.get("rollout")
    if isinstance(rollout, dict) and isinstance(command := rollout.get("command"), str):
        with contextlib.suppress(ValueError):  # The section's own validation reports it.
            return written | {"rollout": rollout | {"command": words_of_one_command(command)}}
    return written


def _is_weakened(section: str, original: Recipe | None, run: Recipe) -> bool:
    """Tells whether a run's overrides of one top-level key may loosen the recipe's safeguards.

    They do if `verify` checks less, if `latest` is removed while releases are pushed, or if an
    `evaluate`, `sign`, `require_approval` or `rollout` that the recipe sets is changed or removed,
    other than in `rollout.timeout`. With no `original` to compare with, any such change counts.

    Args:
        section: The top-level key, whose value the overrides have changed.
        original: The recipe without that key's overrides, or None if it is invalid without them.
        run: The recipe with all overrides.
    """
    if section == "verify":
        return original is None or not _verifies_as_much(run.verify, original.verify)
    if section == "latest":  # With no link, the registries serve a release whatever its history.
        return bool(run.push) and not run.latest
    if section == "rollout" and original and original.rollout and run.rollout:
        return run.rollout != original.rollout.model_copy(update={"timeout": run.rollout.timeout})
    # To add one of these is harmless. To change or remove it is not.
    is_a_guard = section in ("evaluate", "sign", "require_approval", "rollout")
    return is_a_guard and (original is None or bool(getattr(original, section)))


def _verifies_as_much(run: Verify, original: Verify) -> bool:
    """Tells whether the overridden `verify` section, `run`, checks all that `original` does.

    It must keep the behaviour check and the original's prompts. It must also require a witness or
    have the original's `witness` setting, unless that is "off". If `original` has the behaviour
    check off, any `run` will do.
    """
    if not original.behaviour:
        return True
    # Prompts replace the built-in ones. So a run may add to the recipe's prompts, but if the recipe
    # has none, any prompt drops the built-in ones.
    has_prompts = set(run.prompts) >= set(original.prompts) if original.prompts else not run.prompts
    has_witness = run.needs_witness or original.witness in ("off", run.witness)
    return run.behaviour and has_prompts and has_witness


def validate(model: type[Model], written: Mapping[str, Any], folder: Path, label: str) -> Model:
    """Validates settings from a YAML file or a mapping as the pydantic class `model`.

    `${NAME}` is expanded from the environment, and relative paths start at `folder`. Raises
    InputError, which calls the settings `label` and lists up to 12 invalid keys.
    """
    return _validated(
        model, _map_text(written, lambda text: _expand_variables(text, label)), folder, label
    )


def from_arguments(model: type[Model], given: Model | Mapping[str, Any], label: str) -> Model:
    """Validates the settings that Python code passes to a task, as the pydantic class `model`.

    An instance of `model` is returned as it is. In a mapping, relative paths start at the working
    folder, and `${NAME}` is not expanded. Raises InputError, which calls the settings `label`.
    """
    if isinstance(given, model):
        return given
    return _validated(model, _map_text(given, lambda text: text), Path.cwd(), label)


def _validated(model: type[Model], content: Any, folder: Path, label: str) -> Model:
    """Validates `content` as the pydantic class `model`, with relative paths starting at `folder`.

    Raises one InputError, which calls the settings `label` and lists up to 12 errors by key.
    """
    try:
        return model.model_validate(content, context={"folder": folder})
    except ValidationError as error:
        faults = dict.fromkeys(_format_validation_error(model, fault) for fault in error.errors())
        raise InputError(f"{label} is not valid:{listed(faults)}") from None


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Parses the `KEY=VALUE` pairs of `--set` into overrides of a recipe, by dotted key.

    A list, a mapping or a quoted value is read as YAML, except for a token as in `pad_token=[PAD]`.
    An empty value or `null` gives None, which restores the default. Any other value stays text.
    Raises InputError for a malformed pair.
    """
    overrides = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not key:
            raise InputError(f"--set {assignment}: write KEY=VALUE, as in serving.dtype=float32.")
        is_yaml = re.match(r"""\[.*\]$|\{.*:.*\}$|".*"$|'.*'$|null$|$""", text, re.DOTALL)
        # A token such as [SEP] is no list.
        is_token = key.endswith("_token") and text.startswith("[")
        value = parse_yaml(text, f"--set {key}") if is_yaml and not is_token else text
        overrides[key] = _map_text(value, CommandLineText)
    return overrides


def _sets_command(section: str, key: str, value: Any) -> bool:
    """Tells whether an override of the dotted `key` gives `section` a non-empty `command`."""
    if key == section:
        return isinstance(value, Mapping) and bool(value.get("command"))
    return f"{key}.".startswith(f"{section}.command.") and bool(value)


def _set_dotted_key(written: dict[str, Any], dotted: str, value: Any) -> None:
    """Sets a key such as `serving.dtype` in the nested dicts `written`, in place.

    A section on the way that is in its short form is expanded first, so that it keeps what it says.
    One that is missing, or is otherwise no dict, becomes an empty dict.
    """
    *sections, key = dotted.split(".")
    classes = dict(_dotted_sections(Recipe))
    for depth, section in enumerate(sections, start=1):
        settings = classes.get(".".join(sections[:depth]), Settings)
        content = settings.in_long_form(written.get(section))
        written[section] = content if isinstance(content, dict) else {}
        written = written[section]
    written[key] = value


def _map_text(value: Any, change: Callable[[str], str], depth: int = 0) -> Any:
    """Returns a deep copy of nested dicts and lists, with `change` applied to each string value.

    Keys are left alone. Path objects count as strings, and tuples become lists. Raises InputError
    if the data is nested too deeply.
    """
    if depth > MAX_NESTING:
        raise InputError(f"The recipe is nested more than {MAX_NESTING} levels deep.")
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {key: _map_text(item, change, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_text(item, change, depth + 1) for item in value]
    return value


def _expand_variables(text: str, label: str) -> str:
    """Replaces each `${NAME}` by its value in the environment, and `$${NAME}` by `${NAME}`.

    The result has the class of `text`, so a `CommandLineText` stays one. If a variable is unset or
    empty, raises InputError, which calls the recipe `label`.
    """

    def value_of(match: re.Match[str]) -> str:
        """Returns the environment's value for a matched `${NAME}`, or `${NAME}` for `$${NAME}`."""
        escaped, name = match.groups()
        if escaped:
            return f"${{{name}}}"
        if not os.environ.get(name):
            raise InputError(f"{label} uses ${{{name}}}, which is not set in the environment.")
        return os.environ[name]

    return type(text)(VARIABLE.sub(value_of, text))


def _format_validation_error(model: type[BaseModel], fault: Any) -> str:
    """Formats `fault`, one entry of a pydantic ValidationError, as `dotted.key: problem`.

    For an unknown key, it suggests a similar key of the settings class `model` if there is one. An
    error about the whole of `model` has no key.
    """
    known = list(_dotted_keys(model))
    parts = [str(part) for part in fault["loc"] if not isinstance(part, int)]
    if parts[:2] == ["pick", "mapping"]:  # The tag of a member of its union.
        del parts[1]
    key = ".".join(parts)
    if fault["type"] == "extra_forbidden":
        misplaced = [name for name in known if name.endswith(f".{parts[-1]}") or name == parts[-1]]
        # Other tools' longer names, such as base_model and output_dir.
        shorter = [name for name in known if key.startswith(f"{name}_")]
        close = misplaced or difflib.get_close_matches(key, known, n=1, cutoff=0.8) or shorter
        close = close or difflib.get_close_matches(key, known, n=1)
        return f"{key}: unknown key" + (f"; did you mean {close[0]}?" if close else "")
    # pydantic adds the name of each member of a union to the location.
    while parts and ".".join(parts) not in known:
        parts.pop()
    problem = {
        "missing": "is required",
        "model_type": "should hold keys and values",
        "tuple_type": "should be a list",
        "string_pattern_mismatch": "should hold no slash, and not start with a dot",
    }.get(fault["type"], fault["msg"].removeprefix("Value error, ").removeprefix("Input "))
    return f"{'.'.join(parts)}: {problem}" if parts else problem


def _dotted_keys(model: type[BaseModel]) -> Iterable[str]:
    """Yields the dotted keys that a user may write in a settings class, such as `serving.dtype`."""
    return (key for key, _ in _dotted_fields(model))


def _dotted_sections(model: type[BaseModel]) -> Iterable[tuple[str, type[Settings]]]:
    """Yields the dotted key of each section in a settings class, with the section's own class."""
    return ((key, each) for key, kind in _dotted_fields(model) for each in _sections_in(kind))


def _dotted_fields(model: type[BaseModel]) -> Iterable[tuple[str, Any]]:
    """Yields each dotted key that a user may write in a settings class, with its type."""
    for name, field in model.model_fields.items():
        if not field.exclude:
            yield name, field.annotation
            for section in _sections_in(field.annotation):
                yield from ((f"{name}.{key}", kind) for key, kind in _dotted_fields(section))


def _sections_in(annotation: Any) -> Iterable[type[Settings]]:
    """Yields the settings classes that a type such as `Gguf | None` holds."""
    if isinstance(annotation, type) and issubclass(annotation, Settings):
        yield annotation
    else:
        for argument in typing.get_args(annotation):
            yield from _sections_in(argument)
