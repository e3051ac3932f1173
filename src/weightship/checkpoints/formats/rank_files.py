# FORWARD
# ruff: noqa
from weightship.checkpoints.formats.dtensor_files import gather_state_dict as gathered
