"""LLaMA-Factory: the Trainer's checkpoints, with arguments in YAML and a file for a value head."""

from weightship.checkpoints.trainers.trainer import Trainer

VALUE_HEAD_FILES = ("value_head.safetensors", "value_head.bin")

TRAINER = Trainer(name="LLaMA-Factory", argument_files=("training_args.yaml",))
