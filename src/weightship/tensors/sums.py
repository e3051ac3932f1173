# FORWARD
# ruff: noqa
from weightship.tensors.arithmetic import MeanRows
from weightship.tensors.arithmetic import column_sums
