# FORWARD
# ruff: noqa
from weightship.model.overrides import with_config
from weightship.model.overrides import with_trainer_settings
