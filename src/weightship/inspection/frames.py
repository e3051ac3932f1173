# FORWARD
# ruff: noqa
from weightship.inspection.dataframes import diff
from weightship.inspection.dataframes import stats
