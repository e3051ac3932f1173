# FORWARD
# ruff: noqa
from weightship.model.lora.extra_weights import with_extra_weights as with_loose_tensors
