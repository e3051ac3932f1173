"""The kinds of update that a LoRA adapter can hold, one module each. Start at plain.py.

Each module has `edits(adapter, layers)`, which yields an `Edit` for those of the adapter's tensors
that it knows. One adapter's edits are applied in the order of `VARIANTS`, and a tensor that no
variant uses stops the run. To add a variant, write such a module and list it here.

The variants:
    trainable_tokens.py: Single rows of an embedding, trained in full.
    plain.py: The low-rank update of a layer's weight.
    parameters.py: The low-rank update of a raw parameter, such as fused experts.
    experts.py: The low-rank updates of single experts, within their fused tensor.
    lora_bias.py: A bias on B.
    dora.py: DoRA's magnitudes.
"""

from weightship.model.lora.variants import (
    dora,
    experts,
    lora_bias,
    parameters,
    plain,
    trainable_tokens,
)

VARIANTS = (
    trainable_tokens.edits,
    plain.edits,
    parameters.edits,
    experts.edits,
    lora_bias.edits,
    dora.edits,
)
