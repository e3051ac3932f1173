# FORWARD
# ruff: noqa
from weightship.recipe.publishing import MODEL_PLACEHOLDER
from weightship.recipe.publishing import OUTPUT_PLACEHOLDER
from weightship.recipe.publishing import ONLY_A_FILE_NAMES_A_COMMAND
from weightship.recipe.publishing import Command
from weightship.recipe.publishing import Fraction
from weightship.recipe.publishing import Seconds
from weightship.recipe.publishing import Evaluate
