"""Tells whether tool calls are valid for the tools on offer, and whether they are right."""

import json
from collections.abc import Sequence
from typing import Any

import jsonschema
import referencing
from referencing.exceptions import Unresolvable

from weightship.datasets.tools import without_nulls

# Has `name` and `arguments`. A model may have written any JSON value for either.
Call = dict[str, Any]


def are_same_calls(ours: Sequence[Call], theirs: Sequence[Call]) -> bool:
    """Tells whether two turns make the same calls with the same arguments, in any order.

    1 equals 1.0, but neither `true` nor "1". An argument that is null counts as left out.
    """
    return sorted(map(_canonical, ours)) == sorted(map(_canonical, theirs))


def are_valid(calls: Sequence[Call], tools: Sequence[Any]) -> bool:
    """Tells whether there are calls, and each names one of `tools` and fits that tool's schema."""
    functions = [tool.get("function") for tool in tools if isinstance(tool, dict)]
    return bool(calls) and all(
        any(
            isinstance(function, dict)
            and function.get("name") == call["name"]
            and _fits(call["arguments"], function.get("parameters"))
            for function in functions
        )
        for call in calls
    )


def _canonical(call: Call) -> str:
    """Returns a call as JSON text that is the same for equal calls."""

    def number(text: str) -> float:
        """Reads a JSON number with a fraction or an exponent, as an int if it is whole."""
        return int(value) if (value := float(text)).is_integer() else value

    plain = json.loads(json.dumps(without_nulls(call), default=str), parse_float=number)
    return json.dumps(plain, sort_keys=True)


def _fits(arguments: Any, schema: Any) -> bool:
    """Tells whether `arguments` are an object that the JSON Schema of a tool's parameters allows.

    A schema that lists properties allows no others, unless it says so. What is no JSON Schema, or
    refers to another document, allows any object.
    """
    if not isinstance(arguments, dict):
        return False
    if not isinstance(schema, dict):
        return True
    if "properties" in schema:
        schema = {"unevaluatedProperties": False} | schema
    try:
        jsonschema.Draft202012Validator.check_schema(schema)
        # With a registry of its own, the validator fetches no `$ref` from the network.
        validator = jsonschema.Draft202012Validator(schema, registry=referencing.Registry())
        return validator.is_valid(arguments) or validator.is_valid(without_nulls(arguments))
    except (jsonschema.SchemaError, Unresolvable, RecursionError):
        return True
