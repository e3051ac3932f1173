"""Opens training checkpoints as lazy tensors, and accounts for every file beside the weights.

Start at `opening.open_model`, which turns the checkpoint that `training.picking.pick` chose into
the `Inputs` of a run. Opening reads headers and small files, and imports no torch.

Modules:
    checkpoint: `Checkpoint`, one model's weights and auxiliary files, and how to open one.
    inputs: `Inputs`, everything that a run reads.
    opening: Opens a run's checkpoint, base and adapters, and finds a tokenizer saved nearby.
    base: Finds the base that an adapter names, and checks that a run uses that base.
    keys: Tensor names inside torch's wrappers and inside a PeftModel.
    value_heads: Turns a reward model's head into `score.weight`, and drops a policy's critic.
    training_settings: The settings that trainers save outside config.json.
    tokenizer: Reads and edits tokenizer files without transformers.
    witness, witness_choice: Parse a witness, and decide which witness a run uses.
    distances: Estimates how far each tensor is from another model's.

Packages:
    files: What each file in a checkpoint's folder is for, and whether it was written whole.
    training: Which training a checkpoint belongs to, which is newer, and which to pick.
    trainers: What is particular to each trainer, one module for each.
    formats: The readers of weight files, one module for each format.
    quantised: Dequantises weights that are stored quantised.
"""
