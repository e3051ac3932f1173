"""The one list of targets. A new target takes a line here, and a key in the recipe."""

import pkgutil

from weightship.recipe.fields import Settings
from weightship.targets.target import Target

# By recipe key. Their order is part of a release's id, so a new one goes last.
TARGETS = {
    "coreml": "weightship.targets.coreml.target:CoreMLTarget",
    "gguf": "weightship.targets.gguf.target:GgufTarget",
    "compressed": "weightship.targets.compressed.target:CompressedTarget",
    "mlx": "weightship.targets.mlx.target:MlxTarget",
    "onnx": "weightship.targets.onnx.target:OnnxTarget",
}


def target_class(key: str) -> type[Target]:
    return pkgutil.resolve_name(TARGETS[key])


def targets_of(recipe: Settings) -> tuple[Target, ...]:
    """Returns the targets that a recipe asks for, in the order in which a release records them."""
    sections = {key: section for key in TARGETS if (section := getattr(recipe, key))}
    made = (target_class(key).from_settings(section) for key, section in sections.items())
    return tuple(target for targets in made for target in targets)
