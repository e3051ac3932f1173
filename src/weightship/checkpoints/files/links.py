# FORWARD
# ruff: noqa
from weightship.checkpoints.files.inventory import refuse_outside_links as refuse_foreign
