"""Works out which training a checkpoint belongs to, which checkpoint is newer, and which to pick.

A *training* is one run of a trainer, with its resumptions. "The Trainer" is that of transformers,
the only one that keeps a log in each checkpoint. Start at `picking.pick`, or at `run.TrainingRun`.

Modules:
    origin: `Origin`, what a release records of its checkpoint, and fingerprints of logs.
    steps: Reads the step and the trainer from a checkpoint's name.
    run: `TrainingRun`, which reads the logs and file times in a training's folder.
    order: The one order of checkpoints, computed from origins alone.
    picking: Turns a recipe's `checkpoint`, `pick` and `average` into checkpoints.
    curve: The logged losses, for a release's report.
"""
