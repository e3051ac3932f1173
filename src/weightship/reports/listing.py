# FORWARD
# ruff: noqa
from weightship.reports.release import candidates_section
from weightship.reports.release import list_report
