# FORWARD
# ruff: noqa
from weightship.tasks.opening import open_inputs, pick_checkpoint
