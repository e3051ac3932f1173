# FORWARD
# ruff: noqa
from weightship.checkpoints.base import resolve_named_base as named_base
