# FORWARD
# ruff: noqa
from weightship.release.promotion.promote import preview_release as preview
