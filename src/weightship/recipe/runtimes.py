# FORWARD
# ruff: noqa
from weightship.recipe.targets import Scheme
from weightship.recipe.targets import Compressed
from weightship.recipe.targets import Mlx
from weightship.recipe.targets import CompressedSection
from weightship.recipe.targets import MlxSection
