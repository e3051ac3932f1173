# FORWARD
# ruff: noqa
from weightship.inspection.jobs import read_options
