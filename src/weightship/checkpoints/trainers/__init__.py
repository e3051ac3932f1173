"""What is particular to each trainer's checkpoints, as its source defines them.

To add a trainer, write one module here that sets `TRAINER` to a `trainer.Trainer`. Nothing else
has to list it. `verl.py` is a short example.
"""
