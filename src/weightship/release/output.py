"""A recipe's `output` and `latest`, with their placeholders filled in."""

import glob
import re
from pathlib import Path

from weightship.checkpoints.training.origin import Origin
from weightship.errors import InputError
from weightship.recipe.publishing import Publishing

ID_PLACEHOLDER = "{id}"


def root_of(template: str) -> Path:
    """The innermost folder above the output that does not depend on the id."""
    return Path(template.partition(ID_PLACEHOLDER)[0] + "_").parent


def fixed_root(output: str) -> Path:
    """The innermost folder above a recipe's output that is the same for all its releases."""
    return Path(re.split(r"\{(?:name|id|checkpoint|step)\}", output)[0] + "_").parent


def output_pattern(output: str) -> str:
    """Matches the output for any name, id and checkpoint."""
    return re.sub(r"(\{(name|id|checkpoint|step)\})+", "*", glob.escape(output))


def output_template(recipe: Publishing, origin: Origin) -> str:
    """The recipe's output with all but `{id}` filled in."""
    if "{step}" in recipe.output and origin.step is None:
        raise InputError(
            f"output uses {{step}}, but {origin.location} has no step number.\n"
            "Use {checkpoint} or {id}."
        )
    values = {"name": recipe.name, "checkpoint": origin.name, "step": str(origin.step)}
    return re.sub(r"\{(name|checkpoint|step)\}", lambda m: _one_name(values[m[1]]), recipe.output)


def latest_link(recipe: Publishing) -> str | None:
    return recipe.latest and recipe.latest.replace("{name}", _one_name(recipe.name))


def serving_name(name: str) -> str:
    """A release's name, as a file, a Modelfile and Ollama can all hold it."""
    return re.sub(r"[^A-Za-z0-9_.]+", "-", name).strip("-.")[:64] or "model"


def _one_name(text: str) -> str:
    """Keeps a value from adding a level to the path, leaving one, or naming a placeholder."""
    return re.sub(r"^\.|[/\\{}\x00-\x1f]", "_", text) or "_"
