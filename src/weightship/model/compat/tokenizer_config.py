# FORWARD
# ruff: noqa
from weightship.model.compat.tokenizer import is_saved_by_5
from weightship.model.private_settings import (
    without_private_tokenizer_settings as without_private_settings,
)
