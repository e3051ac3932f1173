# FORWARD
# ruff: noqa
from weightship.storage.disk_writes import write_back
