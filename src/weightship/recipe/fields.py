"""The base class and the field types that all settings share."""

import glob
import json
import os
import re
from pathlib import Path
from typing import Annotated, Any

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
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_means_default(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {k: v for k, v in data.items() if v is not None or k not in cls.model_fields}


class TopLevel(Settings):
    """Keys at the top of a recipe. A task takes only those that it reads."""

    written: SkipJsonSchema[dict[str, Any]] = Field(default_factory=dict, exclude=True, repr=False)
    """The recipe as it was written, overrides included and `${NAME}` unexpanded."""
    folder: SkipJsonSchema[str] = Field(default="/", exclude=True, repr=False)
    """Where its relative paths start."""


class Typed(str):
    """Text from the command line. As a path, it starts at the working folder."""


def is_pattern(reference: str) -> bool:
    """Whether a resolved `checkpoint` entry is a pattern rather than one checkpoint."""
    return glob.has_magic(reference) and not os.path.lexists(reference)


def _start(value: object, info: ValidationInfo) -> tuple[str, Path]:
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise ValueError("should be a path")
    folder = Path.cwd() if isinstance(value, Typed) or not info.context else info.context["folder"]
    return str(value), folder


def _path(value: object, info: ValidationInfo) -> str:
    return absolute(*_start(value, info))


def _model(value: object, info: ValidationInfo) -> str:
    return path_or_hub_id(*_start(value, info))


def _model_or_pattern(value: object, info: ValidationInfo) -> str:
    text, folder = _start(value, info)
    if glob.has_magic(text) and is_pattern(absolute(text, folder)):
        # Brackets in the name of the recipe's own folder are not part of the pattern.
        return absolute(text, Path(glob.escape(str(folder))))
    return path_or_hub_id(text, folder)


def _one_or_many(value: object) -> object:
    return [value] if isinstance(value, str) else value


def or_switch(section: type[Settings]) -> BeforeValidator:
    """Lets a section be written as `true`, for its defaults, or as `false`, to leave it out."""
    return BeforeValidator(
        lambda value: {"true": {}, "false": None}.get(str(value).lower(), value),
        json_schema_input_type=section | bool | None,
    )


def typed(value: object, key: str = "") -> object:
    """Numbers and switches from text, where no field says what a value is. `no` stays a word."""
    if isinstance(value, dict):
        return {str(k): typed(v, key if key in _TEXT_KEYS else str(k)) for k, v in value.items()}
    if isinstance(value, list):
        return [typed(item, key) for item in value]
    if not isinstance(value, str) or key in _TEXT_KEYS:
        return value
    if re.fullmatch(r"(?i:true|false|null)|-?(0|[1-9][0-9]{0,30})", value):
        return json.loads(value.lower())
    is_fraction = re.fullmatch(
        r"-?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]{1,2})?", value
    )
    return float(value) if is_fraction else str(value)


JsonSettings = Annotated[dict[str, JsonValue], BeforeValidator(typed)]
Limit = Annotated[float, Field(gt=0, allow_inf_nan=False)]

# Each is absolute (or a URL, or a Hub id) once validated.
PathText = Annotated[str, BeforeValidator(_path)]
ModelText = Annotated[str, BeforeValidator(_model)]
PatternText = Annotated[str, BeforeValidator(_model_or_pattern)]

# Lets a list of one be written as that one value.
OneOrMany = BeforeValidator(_one_or_many, json_schema_input_type=str | list[str])
