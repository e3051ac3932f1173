# FORWARD
# ruff: noqa
from weightship.model.runtime_tensors import TIE_FLAG
from weightship.model.runtime_tensors import check_structure
from weightship.model.runtime_tensors import runtime_tensors
