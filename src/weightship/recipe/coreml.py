# FORWARD
# ruff: noqa
from weightship.recipe.targets import PackageName
from weightship.recipe.targets import JsonName
from weightship.recipe.targets import Text
from weightship.recipe.targets import Seconds
from weightship.recipe.targets import Precision
from weightship.recipe.targets import MinimumOS
from weightship.recipe.targets import BundleFiles
from weightship.recipe.targets import CoreML
