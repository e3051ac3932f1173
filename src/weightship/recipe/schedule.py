# FORWARD
# ruff: noqa
from weightship.recipe.settings import Schedule
