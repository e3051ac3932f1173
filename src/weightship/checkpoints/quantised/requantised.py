# FORWARD
# ruff: noqa
from weightship.checkpoints.quantised.bitsandbytes import Requantised
