# FORWARD
# ruff: noqa
from weightship.release.destinations.lookup import history_at
from weightship.release.destinations.lookup import live_at
from weightship.release.destinations.lookup import open_latest
