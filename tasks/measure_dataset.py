"""measure-dataset: counts a dataset's tokens for the report."""

from weightship.steps.measure_dataset import measure_dataset
from weightship.tasks.step_task import step_task

TASK = step_task(measure_dataset, "measure-dataset")
