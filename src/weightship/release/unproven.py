# FORWARD
# ruff: noqa
from weightship.release.proof import describe_hold as hold_sentence
from weightship.release.proof import unproven_checks
