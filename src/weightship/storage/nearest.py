# FORWARD
# ruff: noqa
from weightship.storage.locate import suggest_paths as nearest_names
