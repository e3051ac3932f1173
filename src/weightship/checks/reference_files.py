# FORWARD
# ruff: noqa
from weightship.checks.independent_reader import read_release as read_back
