"""PEFT adapters: reading them, and merging them into a model as lazy tensors.

Start at planning.py for the merge, and at reading.py for how a checkpoint becomes an `Adapter`.
A LoRA is merged here, a tile at a time, with PEFT as the numerical reference. Any other method is
merged by PEFT's own layers, a module at a time.

Reading an adapter:
    adapter.py: `Adapter`, and the rank and scale of each of its modules.
    reading.py: Makes an `Adapter` from a checkpoint.
    config.py: Checks an adapter's config, or infers one from its tensors.
    methods.py: Refuses the methods that cannot be merged, and what only a LoRA allows.
    fitting.py: Fits the base to the adapter, and the adapter's module names to the base.
    resizing.py: Resizes the per-token tensors that training resized and the adapter lacks.
    single_experts.py: Where one expert's projection lies in a fused tensor.
    unsloth.py: The names of unsloth's own layers for gpt-oss.
    extra_weights.py: Adds weights that were trained in full and saved elsewhere.
    already_merged.py: Decides whether a model has an adapter merged already.

Merging it:
    planning.py: Merges or keeps the adapters, and refuses a merge that would lose the training.
    merge.py: Applies the adapters' edits, and accounts for every one of their tensors.
    edits.py: `Edit` and `Layers`, the interface of a variant.
    variants/: One module for each kind of update, such as plain LoRA or DoRA.
    peft_layers.py: Every method but LoRA.
    combining.py: TIES and DARE.
    arithmetic.py: The lazy tensors that compute the sums.

Handing it to PEFT and to vLLM:
    vllm_limits.py: What vLLM would refuse or skip of an adapter that stays unmerged.
    packing.py: Rewrites factors for single experts, so that a check can run them.
    plain_torch.py: Keeps PEFT from fetching or compiling kernels.
"""
