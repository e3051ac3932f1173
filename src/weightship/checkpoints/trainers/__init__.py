"""Describes what is particular to each trainer's checkpoints, as its source code defines them.

Start at `trainer.py`, which defines `Trainer` and `Scores`. Every other module describes one
trainer: `hf_trainer` (transformers), `deepspeed`, `lightning`, `llama_factory`, `mlx_lm`,
`ms_swift`, `nemo`, `torchtune` and `verl`.

To add a trainer, write one module here that sets `TRAINER` to a `trainer.Trainer`. Nothing else has
to list it, because every module in this folder is imported. `verl.py` is a short example.
"""
