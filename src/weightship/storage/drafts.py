# FORWARD
# ruff: noqa
from weightship.storage.disk_writes import draft_of
