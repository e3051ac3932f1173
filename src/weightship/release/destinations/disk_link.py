# FORWARD
# ruff: noqa
from weightship.release.destinations.disk_links import history_of
