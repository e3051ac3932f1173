# FORWARD
# ruff: noqa
from weightship.release.verify import ReadBack
from weightship.release.verify import Scan
