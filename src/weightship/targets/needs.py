# FORWARD
# ruff: noqa
from weightship.targets.registry import is_need_met as is_met
