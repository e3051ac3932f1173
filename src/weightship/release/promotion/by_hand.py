# FORWARD
# ruff: noqa
from weightship.release.promotion.promote import Promotion
from weightship.release.promotion.catalogue import find_release
from weightship.release.promotion.promote import promote_by_hand
from weightship.release.promotion.promote import roll_back
