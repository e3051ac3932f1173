# FORWARD
# ruff: noqa
from weightship.model.lora.fitting import with_current_modules
