"""PEFT LoRA adapters: reading them, and merging them into a model as lazy tensors.

Start at planning.py for the merge, and at reading.py for how a checkpoint becomes an `Adapter`.
PEFT is the numerical reference, but it is not used to merge, since it would load the whole model.

Reading an adapter:
    adapter.py: `Adapter`, and the rank and scale of each of its modules.
    reading.py: Makes an `Adapter` from a checkpoint.
    config.py: Checks an adapter's config, or infers one from its tensors.
    fitting.py: Fits the base to the adapter, and the adapter's module names to the base.
    extra_weights.py: Adds weights that were trained in full and saved elsewhere.
    already_merged.py: Decides whether a model has an adapter merged already.

Merging it:
    planning.py: Merges or keeps the adapters, and refuses a merge that would lose the training.
    merge.py: Applies the adapters' edits, and accounts for every one of their tensors.
    edits.py: `Edit` and `Layers`, the interface of a variant.
    variants/: One module for each kind of update, such as plain LoRA or DoRA.
    combining.py: TIES and DARE.
    arithmetic.py: The lazy tensors that compute the sums.
"""
