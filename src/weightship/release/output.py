"""Fills in and matches the placeholders of a recipe's `output` and `latest`.

An output may hold `{name}`, `{checkpoint}`, `{step}` and `{id}`. A template is an output in which
only `{id}` is left, since the id is known only once the release is built.
"""

import glob
import re
from pathlib import Path

from weightship.checkpoints.training.origin import Origin
from weightship.errors import InputError
from weightship.recipe.publishing import Publishing

ID_PLACEHOLDER = "{id}"


def output_template(recipe: Publishing, origin: Origin) -> str:
    """Returns the recipe's output with every placeholder but `{id}` filled in.

    Raises InputError if the output has `{step}` and the checkpoint has no step.
    """
    if "{step}" in recipe.output and origin.step is None:
        raise InputError(
            f"output uses {{step}}, but {origin.location} has no step number.\n"
            "Use {checkpoint} or {id}."
        )
    values = {"name": recipe.name, "checkpoint": origin.name, "step": str(origin.step)}
    return re.sub(
        r"\{(name|checkpoint|step)\}", lambda m: _as_path_segment(values[m[1]]), recipe.output
    )


def latest_link(recipe: Publishing) -> str | None:
    """Returns the recipe's `latest` with `{name}` filled in, or None if the recipe has none."""
    return recipe.latest and recipe.latest.replace("{name}", _as_path_segment(recipe.name))


def output_pattern(output: str) -> str:
    """Returns a glob pattern that matches the output for any name, id, checkpoint and step."""
    return re.sub(r"(\{(name|id|checkpoint|step)\})+", "*", glob.escape(output))


def folder_above_id(template: str) -> Path:
    """Returns the innermost folder above the output path `template` that has no `{id}` in it.

    `releases/chat/{id}` and `releases/chat/v1` both give `releases/chat`.
    """
    return Path(template.partition(ID_PLACEHOLDER)[0] + "_").parent


def folder_above_placeholders(output: str) -> Path:
    """Returns the innermost folder above a recipe's `output` that has no placeholder in it.

    `releases/{name}/{id}` gives `releases`.
    """
    return Path(re.split(r"\{(?:name|id|checkpoint|step)\}", output)[0] + "_").parent


def serving_name(name: str) -> str:
    """Returns a release's name in a form that a file name, a Modelfile and Ollama all accept.

    It is cut to 64 characters, and is "model" if no usable character is left.
    """
    return re.sub(r"[^A-Za-z0-9_.]+", "-", name).strip("-.")[:64] or "model"


def _as_path_segment(text: str) -> str:
    """Returns a placeholder's value with `_` in place of each character that is unsafe in a path.

    Those are slashes, braces, control characters and a leading dot. An empty value gives `_`.
    """
    return re.sub(r"^\.|[/\\{}\x00-\x1f]", "_", text) or "_"
