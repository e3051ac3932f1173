# FORWARD
# ruff: noqa
from weightship.recipe.settings import DTYPE_SPELLINGS
from weightship.recipe.settings import Token
from weightship.recipe.settings import Tokens
from weightship.recipe.settings import Number
from weightship.recipe.settings import ServingDType
from weightship.recipe.settings import Files
from weightship.recipe.settings import Metric
from weightship.recipe.settings import PickRule
from weightship.recipe.settings import FurtherAdapter
from weightship.recipe.settings import Combine
from weightship.recipe.settings import Lora
from weightship.recipe.settings import Vocab
from weightship.recipe.settings import Serving
from weightship.recipe.settings import Verify
from weightship.recipe.settings import Cluster
from weightship.recipe.settings import Loading
from weightship.recipe.settings import Recipe
