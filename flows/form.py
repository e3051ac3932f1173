"""The fields of the run forms, and the recipe that a filled-in form gives.

Fields are flat and never None: the UI draws optional and nested ones badly, and sends every
default, so only an empty value can mean "left alone".
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Final, Literal, TypeVar

from pydantic import Field

from weightship.errors import InputError
from weightship.flows import runs
from weightship.recipe.loading import parse_recipe
from weightship.recipe.settings import Recipe
from weightship.storage.text import parse_json

AS_IN_THE_RECIPE: Final = "as in the recipe"
UNLESS_A_TRIAL: Final = "unless a trial"

Settings = TypeVar("Settings")

ConfigText = Annotated[
    str, Field(title="Recipe", description="Fixed by the deployment. A change here has no effect.")
]
ConfigFolder = Annotated[
    str, Field(title="Recipe's folder", description="Where relative paths start. Fixed likewise.")
]
Checkpoint = Annotated[
    str,
    Field(
        title="Checkpoint",
        description=(
            "A path or pattern on the worker, from the recipe's folder; a Hub id; or a URL. "
            "Empty: as in the recipe."
        ),
    ),
]
Base = Annotated[
    str,
    Field(
        title="Base model",
        description="The folder or Hub id that an adapter is merged into. Empty: as in the recipe.",
    ),
]
MoreTokens = Annotated[
    str,
    Field(
        title="More tokens",
        description=(
            'Added after the recipe\'s own. Separate with spaces, or write a list: ["<a>", "b,"].'
        ),
    ),
]
DType = Annotated[
    Literal["as in the recipe", "keep", "bfloat16", "float16", "float32"],
    Field(title="Serving dtype", description="Of the released weights. keep: the checkpoint's."),
]
Promote = Annotated[
    Literal["unless a trial", "yes", "no"],
    Field(
        title="Promote",
        description="Whether latest may move. Another base, dtype or token makes a run a trial.",
    ),
]
DryRun = Annotated[
    bool, Field(title="Dry run", description="Report what would change, and write nothing.")
]


def deployed_recipe(
    config_text: str,
    config_folder: str,
    overrides: Mapping[str, str] | None = None,
    more_tokens: str = "",
    *,
    prefix: str = "",
) -> Recipe:
    """Parses the recipe of the current flow run, with the values from Prefect's run form applied.

    Args:
        config_text: The recipe's YAML, as sent to the flow. If the run has a deployment, the
            deployment's stored value is used instead.
        config_folder: Where the recipe's relative paths start. Here too, a deployment's value wins.
        overrides: The form's values by recipe key. An empty one leaves the key alone.
        more_tokens: The form's text of tokens to add after the recipe's own.
        prefix: What the deployment's name has before the recipe's name. A recipe with no `name`
            takes the deployment's, without this prefix.
    """
    written, folder, label = runs.read_config(config_text, config_folder)
    name = runs.deployment_name(prefix)
    filled: dict[str, Any] = {
        key: escape_variables(text) for key, text in (overrides or {}).items() if text
    }

    def read(fields: Mapping[str, Any]) -> Recipe:
        return parse_recipe(written, folder, name or runs.DEFAULT_RECIPE_NAME, fields, label=label)

    recipe = read_with_fields(read, filled, label)
    if tokens := _parse_tokens(more_tokens):
        own = (recipe.written.get("vocab") or {}).get("add_tokens") or []
        own = [own] if isinstance(own, str) else own
        recipe = read_with_fields(
            read, filled | {"vocab.add_tokens": [*own, *map(escape_variables, tokens)]}, label
        )
    # With no deployment, the text is a parameter, which whoever starts the run chooses.
    return recipe.model_copy(update={"is_from_a_file": bool(name)})


def read_with_fields(
    read: Callable[[Mapping[str, Any]], Settings], fields: Mapping[str, Any], label: str
) -> Settings:
    """Returns `read(fields)`: a config, parsed with the values from Prefect's run form applied.

    On an InputError, it finds out whether the config or the form is wrong. If `read({})` gives the
    same error, that error is raised as it is. Otherwise the message says "This run's form" in place
    of `label`, the config's name.
    """
    try:
        return read(fields)
    except InputError as error:
        try:
            read({})
        except InputError as own:
            if str(own) == str(error):
                raise error from None
        raise InputError(str(error).replace(label, "This run's form", 1)) from None


def _parse_tokens(text: str) -> list[str]:
    """Parses the run form's "More tokens" field: a JSON list, or tokens separated by spaces.

    Raises InputError if text that is no list has commas, semicolons or quoted tokens, since those
    marks might belong to a token.
    """
    if re.match(r'\s*\[\s*"', text):
        tokens = parse_json(text, "More tokens")
        if not all(isinstance(token, str) for token in tokens):
            raise InputError("More tokens should list texts, each in double quotes.")
        return tokens
    tokens = text.split()
    if any(re.search(r"""[,;]|^\[?['"]|['"]\]?$""", token) for token in tokens):
        guess = json.dumps(re.findall(r"""[^\s,;'"]+""", text), ensure_ascii=False)
        raise InputError(
            f"More tokens has commas or quotes that may or may not belong to a token: {text}\n"
            f"Separate the tokens with spaces alone, or write a list, such as {guess}."
        )
    return tokens


def escape_variables(text: str) -> str:
    """Turns each `${NAME}` in `text` into `$${NAME}`, so that it is not expanded.

    A value typed into a run's form must not be able to read the worker's environment.
    """
    return re.sub(r"\$\{[A-Za-z_]\w*\}", r"$\g<0>", text)
