# FORWARD
# ruff: noqa
from weightship.model.vocabulary.special_tokens import EOS_ID
