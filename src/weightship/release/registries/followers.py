# FORWARD
# ruff: noqa
from weightship.release.registries.pushing import followers_of
from weightship.release.registries.pushing import record_followers as note_followers
