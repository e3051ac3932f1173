# FORWARD
# ruff: noqa
from weightship.checkpoints.tokenizer import TOKENIZER_JSON
from weightship.checkpoints.tokenizer import have_same_merges
from weightship.checkpoints.tokenizer import with_added_tokens
from weightship.checkpoints.tokenizer import without_limits
from weightship.checkpoints.tokenizer import without_merges
