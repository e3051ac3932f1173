# FORWARD
# ruff: noqa
from weightship.inference.chat import probe_ids, _PROBE_TURNS as _TURNS
