# FORWARD
# ruff: noqa
from weightship.checkpoints.training.picking import ScoreComparison as Standing
