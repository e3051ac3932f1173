# FORWARD
# ruff: noqa
from weightship.recipe.targets import FileType
from weightship.recipe.targets import Gguf
from weightship.recipe.targets import GgufSection
