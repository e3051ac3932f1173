"""ms-swift: the Trainer's checkpoints, with arguments of its own in JSON."""

from weightship.checkpoints.trainers.trainer import Trainer

TRAINER = Trainer(name="ms-swift", argument_files=("args.json", "sft_args.json"))
