# FORWARD
# ruff: noqa
from weightship.checks.witness.check import compare_weights_and_outputs as try_release
