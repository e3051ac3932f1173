# FORWARD
# ruff: noqa
from weightship.checkpoints.files.usage import drop_duplicate_weights as without_copies
