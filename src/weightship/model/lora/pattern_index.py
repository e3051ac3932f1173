# FORWARD
# ruff: noqa
from weightship.model.lora.adapter import PatternIndex
from weightship.model.lora.adapter import joined_by_value
