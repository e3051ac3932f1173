# FORWARD
# ruff: noqa
from weightship.storage.files import birth_time
