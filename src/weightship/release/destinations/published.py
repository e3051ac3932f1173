# FORWARD
# ruff: noqa
from weightship.release.destinations.lookup import release_at
from weightship.release.destinations.lookup import releases_around
from weightship.release.destinations.lookup import releases_of
