# FORWARD
# ruff: noqa
from weightship.checkpoints.training_settings import read_training_config
from weightship.checkpoints.training_settings import release_dtype
