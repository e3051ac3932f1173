"""From a YAML file or a mapping, with overrides, to validated settings."""

import difflib
import os
import re
import typing
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from weightship.errors import InputError, listed
from weightship.recipe.evaluation import ONLY_A_FILE_NAMES_A_COMMAND
from weightship.recipe.fields import Typed
from weightship.recipe.model import Recipe, Verify
from weightship.recipe.yaml_text import MAX_NESTING, MAX_YAML_BYTES, parse_yaml
from weightship.references import absolute
from weightship.storage.files import LocalFile
from weightship.storage.text import read_text

VARIABLE = re.compile(r"(\$?)\$\{([A-Za-z_]\w*)\}")

Model = TypeVar("Model", bound=BaseModel)
RecipeSource = str | os.PathLike[str] | Mapping[str, Any]


def load_recipe(source: RecipeSource, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Reads a recipe from a file or a mapping. Overrides are keyed by dotted path."""
    if isinstance(source, Mapping):
        return parse_recipe(source, Path.cwd(), "release", overrides, label="The recipe")
    path = Path(absolute(os.fspath(source), Path.cwd()))
    recipe = parse_recipe(read_yaml_file(path), path.parent, path.stem, overrides, label=str(path))
    return recipe.model_copy(update={"is_from_a_file": True})


def is_recipe(reference: str) -> bool:
    """Where a checkpoint or a release could be meant instead."""
    return reference.lower().endswith((".yaml", ".yml")) and not Path(reference).is_dir()


def read_yaml_file(path: Path) -> Any:
    return parse_yaml(read_text(LocalFile(path), MAX_YAML_BYTES), str(path))


def parse_recipe(
    written: Any,
    folder: Path,
    default_name: str,
    overrides: Mapping[str, Any] | None = None,
    *,
    label: str,
) -> Recipe:
    """Validates a recipe whose relative paths start at `folder`."""
    if not isinstance(written, Mapping):
        raise InputError(f"{label} must hold keys such as `checkpoint:` and `output:`.")
    overrides = overrides or {}
    if any(map(_names_a_command, overrides.items())):
        raise InputError(ONLY_A_FILE_NAMES_A_COMMAND)

    def with_overrides(keys: Iterable[str]) -> Recipe:
        content = _map_text(written, lambda text: text)
        for key in keys:
            _override(content, key, _map_text(overrides[key], lambda text: text))
        if taken := [k for k in content if getattr(Recipe.model_fields.get(k), "exclude", None)]:
            raise InputError(f"{label} is not valid:\n  {taken[0]}: unknown key")
        named = content | {"name": content.get("name") or default_name}
        own = {"written": content, "folder": str(folder)}
        return validate(Recipe, named, folder, label).model_copy(update=own)

    def without(section: str) -> Recipe | None:
        try:
            return with_overrides(k for k in overrides if k.partition(".")[0] != section)
        except InputError:  # The recipe cannot do without this override.
            return None

    recipe = with_overrides(overrides)
    own = {section: without(section) for section in (key.partition(".")[0] for key in overrides)}
    overridden = [
        section
        for section, other in own.items()
        if other is None or getattr(other, section) != getattr(recipe, section)
    ]
    weakened = [section for section in overridden if _weakens(section, own[section], recipe)]
    return recipe.model_copy(update={"overridden": tuple(overridden), "weakened": tuple(weakened)})


def _weakens(section: str, own: Recipe | None, run: Recipe) -> bool:
    """Tells whether a run's other value for a key may let through what the recipe would stop.

    `own` is the recipe without that override, or None if it is not valid so.
    """
    if section == "verify":
        return own is None or not _verifies_as_much(run.verify, own.verify)
    if section == "latest":  # With no link, the registries serve a release whatever its history.
        return bool(run.push) and not run.latest
    # To add one of these is harmless. To change or remove it is not.
    is_a_guard = section in ("evaluate", "sign", "require_approval")
    return is_a_guard and (own is None or bool(getattr(own, section)))


def _verifies_as_much(run: Verify, own: Verify) -> bool:
    if not own.behaviour:
        return True
    # Prompts take the place of the built-in ones, so only further ones beside the recipe's add.
    has_prompts = set(run.prompts) >= set(own.prompts) if own.prompts else not run.prompts
    has_witness = run.needs_witness or own.witness in ("off", run.witness)
    return run.behaviour and has_prompts and has_witness


def validate(model: type[Model], written: Mapping[str, Any], folder: Path, label: str) -> Model:
    """Expands `${NAME}`, anchors paths at `folder`, and lists every faulty key at once."""
    return _validated(model, _map_text(written, lambda text: _expand(text, label)), folder, label)


def from_arguments(model: type[Model], given: Model | Mapping[str, Any], label: str) -> Model:
    """Settings that a program passes to a task. Paths start at the working folder."""
    if isinstance(given, model):
        return given
    return _validated(model, _map_text(given, lambda text: text), Path.cwd(), label)


def _validated(model: type[Model], content: Any, folder: Path, label: str) -> Model:
    try:
        return model.model_validate(content, context={"folder": folder})
    except ValidationError as error:
        faults = dict.fromkeys(_describe(model, fault) for fault in error.errors())
        raise InputError(f"{label} is not valid:{listed(faults)}") from None


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Reads `KEY=VALUE` pairs. A value in [] or {} is YAML; an empty one restores the default."""
    overrides = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not key:
            raise InputError(f"--set {assignment}: write KEY=VALUE, as in serving.dtype=float32.")
        is_yaml = re.match(r"""\[.*\]$|\{.*:.*\}$|".*"$|'.*'$|null$|$""", text, re.DOTALL)
        # A token such as [SEP] is no list.
        is_token = key.endswith("_token") and text.startswith("[")
        value = parse_yaml(text, f"--set {key}") if is_yaml and not is_token else text
        overrides[key] = _map_text(value, Typed)
    return overrides


def _names_a_command(override: tuple[str, Any]) -> bool:
    key, value = override
    if key == "evaluate":
        return isinstance(value, Mapping) and bool(value.get("command"))
    return f"{key}.".startswith("evaluate.command.") and bool(value)


def _override(written: dict[str, Any], dotted: str, value: Any) -> None:
    *sections, key = dotted.split(".")
    for section in sections:
        if not isinstance(written.get(section), dict):
            written[section] = {}
        written = written[section]
    written[key] = value


def _map_text(value: Any, change: Callable[[str], str], depth: int = 0) -> Any:
    """A copy of plain data, with every text changed."""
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


def _expand(text: str, label: str) -> str:
    def value_of(match: re.Match[str]) -> str:
        escaped, name = match.groups()
        if escaped:
            return f"${{{name}}}"
        if not os.environ.get(name):
            raise InputError(f"{label} uses ${{{name}}}, which is not set in the environment.")
        return os.environ[name]

    return type(text)(VARIABLE.sub(value_of, text))


def _describe(model: type[BaseModel], fault: Any) -> str:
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


def _dotted_keys(annotation: Any) -> Iterable[str]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            if not field.exclude:
                yield name
                yield from (f"{name}.{inner}" for inner in _dotted_keys(field.annotation))
    else:
        for argument in typing.get_args(annotation):
            yield from _dotted_keys(argument)
