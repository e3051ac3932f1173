"""The recipe's JSON Schema, for editors. `make schema` writes it to docs/."""

import json
from typing import Any

from weightship.recipe.settings import Recipe


def recipe_schema() -> dict[str, Any]:
    """Returns the JSON Schema of a recipe's YAML file, in which `name` is optional."""
    schema = Recipe.model_json_schema()
    schema["required"].remove("name")  # The loader takes it from the file's name.
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


if __name__ == "__main__":
    print(json.dumps(recipe_schema(), indent=2))
