# FORWARD
# ruff: noqa
from weightship.release.promotion.rules import state_of
