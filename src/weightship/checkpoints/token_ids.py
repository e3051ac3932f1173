# FORWARD
# ruff: noqa
from weightship.checkpoints.tokenizer import read_tokens
