# FORWARD
# ruff: noqa
from weightship.checkpoints.training.origin import fingerprinted_length as marked_length
from weightship.checkpoints.training.origin import prefix_fingerprints as start_marks
