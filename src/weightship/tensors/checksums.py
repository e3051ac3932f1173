# FORWARD
# ruff: noqa
from weightship.tensors.digests import find_crc_failures as failing
