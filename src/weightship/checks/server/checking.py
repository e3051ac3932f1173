# FORWARD
# ruff: noqa
from weightship.checks.server.check import check_server
