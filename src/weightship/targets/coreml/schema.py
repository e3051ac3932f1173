# FORWARD
# ruff: noqa
from weightship.targets.coreml.graph import Model
