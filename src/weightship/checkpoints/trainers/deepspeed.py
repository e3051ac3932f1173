"""DeepSpeed: the state that it adds to another trainer's checkpoint.

Where a checkpoint has no other weights, `formats.zero` gathers them from this state.
"""

from weightship.checkpoints.files.ignored import TRAINING_STATE
from weightship.checkpoints.trainers.trainer import Trainer

TRAINER = Trainer(
    name="DeepSpeed",
    ignored_files={TRAINING_STATE: r"latest|zero_to_fp32\.py|.*_(optim|model)_states\.pt"},
    ignored_folders={TRAINING_STATE: r"global_step\d+"},
)
