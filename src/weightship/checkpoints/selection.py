# FORWARD
# ruff: noqa
from weightship.checkpoints.checkpoint import open_with_base_names as open_beside_base
from weightship.checkpoints.checkpoint import open_with_state_key as open_selected
from weightship.checkpoints.checkpoint import without_wrapper_prefixes as unwrapped
