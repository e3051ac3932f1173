# FORWARD
# ruff: noqa
from weightship.tensors.arithmetic import one_torch_thread
from weightship.tensors.arithmetic import repeatable_arithmetic
