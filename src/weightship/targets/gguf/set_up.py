# FORWARD
# ruff: noqa
from weightship.targets.gguf.installation import set_up
