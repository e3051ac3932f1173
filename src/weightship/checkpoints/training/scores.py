# FORWARD: for inspection/first_recipe.py. Delete this file.
from weightship.checkpoints.trainers.hf_trainer import logged_metrics, recorded_best, trainer_state

__all__ = ["logged_metrics", "recorded_best", "trainer_state"]
