# FORWARD
# ruff: noqa
from weightship.tensors.byte_scans import NAN
from weightship.tensors.byte_scans import find_non_finite as fault_in
