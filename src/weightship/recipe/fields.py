"""The base class and the field types that all settings share."""

import glob
import json
import os
import re
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    ValidationInfo,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema

from weightship.frozen import Frozen
from weightship.references import absolute, path_or_hub_id

_TEXT_KEYS = ("id2label", "stop_strings")


class Settings(Frozen):
    """The base class of the recipe and its sections: frozen, and refusing unknown keys."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)
    # The key that a text in place of the section sets, if the section has such a short form.
    bare_key: ClassVar[str | None] = None

    @classmethod
    def in_long_form(cls, written: Any) -> Any:
        """Expands a section's short form, such as `schedule: "@daily"`, to keys and values."""
        return {cls.bare_key: written} if cls.bare_key and isinstance(written, str) else written

    @model_validator(mode="before")
    @classmethod
    def _normalise(cls, data: Any) -> Any:
        """Expands a short form, and drops known keys set to None, so that their defaults apply."""
        if not isinstance(data := cls.in_long_form(data), dict):
            return data
        return {k: v for k, v in data.items() if v is not None or k not in cls.model_fields}


class TopLevel(Settings):
    """The base class of the groups of keys at the top of a recipe, such as `Publishing`.

    The keys are grouped so that a task takes only those that it reads. The two fields here are no
    keys: the loader sets them.
    """

    written: SkipJsonSchema[dict[str, Any]] = Field(default_factory=dict, exclude=True, repr=False)
    """The recipe as it was written, overrides included and `${NAME}` unexpanded."""
    folder: SkipJsonSchema[str] = Field(default="/", exclude=True, repr=False)
    """Where its relative paths start."""


class CommandLineText(str):
    """Text from the command line. As a path it starts at the working folder, not the recipe's."""


def is_pattern(reference: str) -> bool:
    """Tells whether an entry of the recipe's `checkpoint` is a glob, such as `/runs/checkpoint-*`.

    `reference` has been made absolute already. A path that exists is no pattern, even if its name
    holds brackets or a star.
    """
    return glob.has_magic(reference) and not os.path.lexists(reference)


def _path_and_base_folder(value: object, info: ValidationInfo) -> tuple[str, Path]:
    """Returns a recipe's path as text, and the folder against which it is resolved if relative.

    That is the recipe's folder, which `info.context` holds. It is the working folder for a path
    from the command line, or if there is no context. Raises ValueError if `value` is not text, is
    blank, or holds a NUL.
    """
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise ValueError("should be a path")
    folder = (
        Path.cwd()
        if isinstance(value, CommandLineText) or not info.context
        else info.context["folder"]
    )
    return str(value), folder


def _resolve_path(value: object, info: ValidationInfo) -> str:
    """Validates a path or a store's URL in a recipe, and returns it absolute and normalised."""
    return absolute(*_path_and_base_folder(value, info))


def _resolve_model(value: object, info: ValidationInfo) -> str:
    """Validates a model's location in a recipe, and returns an absolute path, a URL or a Hub id."""
    return path_or_hub_id(*_path_and_base_folder(value, info))


def _resolve_model_or_pattern(value: object, info: ValidationInfo) -> str:
    """Validates a checkpoint's location in a recipe, which may be a glob such as `checkpoint-*`.

    Returns an absolute glob pattern, an absolute path, a URL or a Hub id.
    """
    text, folder = _path_and_base_folder(value, info)
    if glob.has_magic(text) and is_pattern(absolute(text, folder)):
        # Brackets in the name of the recipe's own folder are not part of the pattern.
        return absolute(text, Path(glob.escape(str(folder))))
    return path_or_hub_id(text, folder)


def _one_or_many(value: object) -> object:
    """Wraps a single string in a list, and passes any other value through."""
    return [value] if isinstance(value, str) else value


def allow_boolean(section: type[Settings]) -> BeforeValidator:
    """Returns a validator that lets a recipe's section be written as a boolean, as in `gguf: true`.

    `true` gives the defaults of the settings class `section`, and `false` gives None.
    """
    return BeforeValidator(
        lambda value: {"true": {}, "false": None}.get(str(value).lower(), value),
        json_schema_input_type=section | bool | None,
    )


def infer_types(value: object, key: str = "") -> object:
    """Converts strings such as "0.7", "true" and "null" in nested dicts and lists to their values.

    It serves free-form settings such as the recipe's `config`, where no field says what type a
    value has. `no` stays a word, and so does everything under a key that always holds text, such as
    `id2label`.

    Args:
        key: The key under which `value` stands.
    """
    if isinstance(value, dict):
        return {
            str(k): infer_types(v, key if key in _TEXT_KEYS else str(k)) for k, v in value.items()
        }
    if isinstance(value, list):
        return [infer_types(item, key) for item in value]
    if not isinstance(value, str) or key in _TEXT_KEYS:
        return value
    if re.fullmatch(r"(?i:true|false|null)|-?(0|[1-9][0-9]{0,30})", value):
        return json.loads(value.lower())
    is_fraction = re.fullmatch(
        r"-?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]{1,2})?", value
    )
    return float(value) if is_fraction else str(value)


# Free-form keys for a JSON file, such as config.json.
JsonSettings = Annotated[dict[str, JsonValue], BeforeValidator(infer_types)]
# An upper bound, such as that on a KL divergence.
Limit = Annotated[float, Field(gt=0, allow_inf_nan=False)]

# Each is absolute (or a URL, or a Hub id) once validated.
PathText = Annotated[str, BeforeValidator(_resolve_path)]
ModelText = Annotated[str, BeforeValidator(_resolve_model)]
PatternText = Annotated[str, BeforeValidator(_resolve_model_or_pattern)]

# Lets a list of one be written as that one value.
OneOrMany = BeforeValidator(_one_or_many, json_schema_input_type=str | list[str])
