"""The model as a plan holds it, and the steps that plan a release of it. Start at load.py.

Nothing here writes weights. A step builds lazy tensors and edits small files in memory, and the
writer reads the result later. What transformers expects of a model is learnt by building the model
on the meta device.

A tensor has two names. Its stored name is the one in the weight files, and its run-time name is the
one in the loaded model's state dict. The two differ where transformers renames, fuses or splits
tensors while loading.

The values, which import neither torch nor transformers:
    model.py: `Model`, a set of lazy tensors and the files beside them.
    plan.py: `Plan`, what was trained and what will be released.

The steps, in the order in which a run takes them:
    load.py: Makes the first plan from a checkpoint, its base and its adapters.
    lora/: Reads adapters, and merges them or keeps them.
    average.py: Averages several checkpoints.
    vocabulary/: Adds tokens, and sets special tokens and the chat template.
    compat/: Edits the release so that older readers load the same model.

The stages of load.py:
    files.py: Chooses between the checkpoint's files and the base's.
    custom_code.py: Checks the Python files that the configs name.
    assembly.py: Gives the model its weights, dequantises them, and sets their dtype.
    overrides.py: Applies the recipe's and the trainer's settings to the configs.
    classifier.py: Sets a classifier's labels, and makes a classifier of a reward model.
    witnessed.py: Takes from a witness what training saved in no file.
    private_settings.py: Removes credentials and local paths.

What the steps ask of transformers:
    architecture.py: The model's class, config, tensor shapes and tied weights.
    layout.py: How stored tensors map to run-time tensors.
    runtime_tensors.py: Reads and replaces tensors by run-time name.
    vocab_size.py: The vocabulary size, and the tensors that depend on it.
    libraries.py: Context managers around calls into torch, transformers and PEFT.

No step changes its arguments. A step that has something to tell the user returns what it made and,
last, a new list of `Change`s. A step that takes a whole `Plan` returns `plan.after(...)` instead.
"""
