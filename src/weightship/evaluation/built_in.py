# FORWARD
# ruff: noqa
from weightship.evaluation.dataset_scoring import check_dataset_suits as check_fit
