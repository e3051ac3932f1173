"""An adapter released as it is (`lora.merge: false`)."""

from collections.abc import Mapping
from dataclasses import replace

from weightship.checkpoints.keys import plain_name
from weightship.errors import InputError, listed
from weightship.model.lora.adapter import FACTORS, Adapter
from weightship.model.model import Model
from weightship.model.runtime import runtime_tensors
from weightship.model.vocab_size import vocabulary_axes
from weightship.tensors.compare import same_values
from weightship.tensors.dtypes import DTYPES
from weightship.tensors.lazy import Tensor
from weightship.tensors.views import cast


def with_trained_tensors(adapter: Adapter, trained: Model, base: Model) -> Adapter:
    """Adds what a whole PeftModel keeps among its base's weights: biases, resized embeddings."""
    tensors, original = runtime_tensors(trained), runtime_tensors(base)
    adapted = set(adapter.modules(*FACTORS))
    bias = adapter.config.get("bias", "none")
    names = [
        name
        for name in tensors
        if name.endswith(".bias")
        and (bias == "all" or (bias == "lora_only" and name.removesuffix(".bias") in adapted))
    ]
    shapes = {name: tensor.shape for name, tensor in original.items()}
    resized = (name for name in vocabulary_axes(trained) if name in tensors)
    names += [name for name in resized if shapes.get(name) != tensors[name].shape]
    others = [name for name in tensors if name in original and name not in names]
    if differing := [
        name for name in others if not _same_but_for_rounding(tensors[name], original[name])
    ]:
        raise InputError(
            f"These base weights of {adapter.label} differ from those of {base.label}, so the "
            f"adapter alone is not the trained model:{listed(differing)}\nSet lora.merge: true."
        )
    return with_saved(adapter, {name: tensors[name] for name in names})


def _same_but_for_rounding(first: Tensor, second: Tensor) -> bool:
    narrow = min(first.dtype, second.dtype, key=lambda dtype: DTYPES[dtype].size)
    return same_values(cast(first, narrow), cast(second, narrow))


def with_saved(adapter: Adapter, runtime: Mapping[str, Tensor]) -> Adapter:
    """Adds the tensors that the adapter lacks, under the keys at which PEFT looks for them."""
    own = set(map(plain_name, adapter.saved()))
    wrapped = dict.fromkeys(adapter.modules(*FACTORS), "base_layer.")
    wrapped |= dict.fromkeys(
        adapter.modules(".token_adapter.trainable_tokens_delta"), "token_adapter.base_layer."
    )
    # PEFT wraps a head that is tied to trainable tokens too, and loads it with them.
    with_tokens = [runtime.get(f"{m}.weight") for m, via in wrapped.items() if "token" in via]
    added = {}
    for name, tensor in runtime.items():
        module, dot, leaf = name.rpartition(".")
        if name not in own and (module in wrapped or tensor not in with_tokens):
            added[f"{module}{dot}{wrapped.get(module, '')}{leaf}"] = tensor
    return replace(adapter, tensors={**adapter.tensors, **added})
