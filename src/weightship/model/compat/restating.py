# FORWARD
# ruff: noqa
from weightship.model.compat.model import plan_compatible_model as restate_model
from weightship.model.compat.tokenizer import plan_compatible_tokenizer as restate_tokenizer
