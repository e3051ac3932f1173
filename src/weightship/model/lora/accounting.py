# FORWARD
# ruff: noqa
from weightship.model.lora.config import peft_config
