# FORWARD
# ruff: noqa
from weightship.model.libraries import isolated
