"""Reads recipes: the YAML files that say what to release, and how.

Start at `settings.py`, whose `Recipe` is the validated, frozen form of a recipe, and then read
`load_recipe` in `loading.py`.

- `settings.py`, `publishing.py` and `targets.py` define the keys: those for building the model, for
  publishing it, and for exporting it. `fields.py` has their base class and field types.
  `commands.py` reads the commands that a recipe names.
- `loading.py` applies overrides, expands `${NAME}` and words the errors. `yaml_text.py` parses
  YAML.
- `privacy.py` removes local paths and private text from what a release records, and
  `variables.py` the values of `${NAME}` from messages.
- `schema.py` prints the JSON Schema, docs/recipe.schema.json.

The docstrings of the recipe's sections and of their attributes are that schema's help text, which
users see. Notes for developers are therefore comments above the classes.
"""
