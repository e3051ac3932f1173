# FORWARD
# ruff: noqa
from weightship.targets.registry import serving_notes
