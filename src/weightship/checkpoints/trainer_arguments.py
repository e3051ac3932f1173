# FORWARD
# ruff: noqa
from weightship.checkpoints.training_settings import ROPE_KEYS
from weightship.checkpoints.training_settings import read_config_overrides as trained_settings
