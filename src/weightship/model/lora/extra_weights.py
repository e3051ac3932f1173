"""Adds to an adapter the weights that were trained in full, but are not among its own tensors.

They may lie in a file beside the adapter, as a projector often does, or among the base weights of a
whole PeftModel. They join the adapter as whole tensors, so that a merge and an unmerged release
both carry them.
"""

from collections.abc import Mapping
from dataclasses import replace

from weightship.checkpoints import keys
from weightship.checkpoints.checkpoint import Checkpoint
from weightship.checkpoints.files.integrity import check_integrity
from weightship.checkpoints.files.inventory import extra_weights_error
from weightship.checkpoints.files.known_names import ADAPTER_CONFIG
from weightship.checkpoints.keys import plain_name
from weightship.errors import InputError, listed
from weightship.model.architecture import architecture_of
from weightship.model.layout import runtime_name
from weightship.model.lora.adapter import Adapter
from weightship.model.model import Model
from weightship.model.runtime_tensors import runtime_tensors
from weightship.model.vocab_size import vocabulary_axes
from weightship.recipe.settings import Loading
from weightship.tensors.compare import same_values
from weightship.tensors.dtypes import DTYPES
from weightship.tensors.lazy import Tensor
from weightship.tensors.views import cast


def with_extra_weights(
    recipe: Loading, checkpoint: Checkpoint, adapter: Adapter, base: Model
) -> Adapter:
    """Returns the adapter plus the fully trained layers that lie in other files in its folder.

    A multimodal model's projector is often saved in that way. A tensor that equals the base's is
    left out.

    Raises:
        InputError: Such a file is a second adapter, is incomplete, or does not fit the model.
    """
    for path, found in checkpoint.extra_weights.items():
        if ADAPTER_CONFIG in found.files:
            raise extra_weights_error(
                checkpoint,
                {path: "is a second adapter"},
                "To merge it too, list it under lora.adapters.",
            )
        check_integrity(found, recipe.files)
        try:
            adapter = with_saved_tensors(adapter, _changed_tensors(found, adapter, base))
        except _DoesNotFit as reason:
            raise extra_weights_error(checkpoint, {path: str(reason)}) from None
    return adapter


def with_trained_tensors(adapter: Adapter, trained: Model, base: Model) -> Adapter:
    """Adds to the adapter the base weights that were trained along with it.

    These are the biases that the config's `bias` trains, and resized embeddings. An unmerged
    release needs them, because its users load the original base.

    Args:
        trained: The base weights as the checkpoint holds them.
        base: The original base.

    Raises:
        InputError: Other weights differ too, so the adapter alone is not the trained model.
    """
    tensors, original = runtime_tensors(trained), runtime_tensors(base)
    adapted = set(adapter.adapted())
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
        name for name in others if not _is_same_up_to_rounding(tensors[name], original[name])
    ]:
        raise InputError(
            f"These base weights of {adapter.label} differ from those of {base.label}, so the "
            f"adapter alone is not the trained model:{listed(differing)}\nSet lora.merge: true."
        )
    return with_saved_tensors(adapter, {name: tensors[name] for name in names})


def with_saved_tensors(adapter: Adapter, runtime: Mapping[str, Tensor]) -> Adapter:
    """Adds full tensors to the adapter, under the keys at which PEFT looks for them on loading.

    For example, the weight of an adapted layer goes under `base_layer.weight`.

    Args:
        runtime: The tensors, by their names in the loaded model. Those that the adapter has already
            are skipped, as is a head tied to an embedding with trainable tokens.
    """
    own = set(map(plain_name, adapter.saved()))
    wrapped = dict.fromkeys(adapter.adapted(), "base_layer.")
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


class _DoesNotFit(Exception):
    """A file's tensors cannot go into the model. The message, put after its name, says why."""


def _changed_tensors(found: Checkpoint, adapter: Adapter, base: Model) -> dict[str, Tensor]:
    """Returns the tensors in `found`, a weight file beside the adapter, that change the model.

    They are keyed by their names in the loaded model. Tensors that equal the base's or the
    adapter's are skipped, and so are the frozen copies that PEFT keeps under `original_module`.

    Raises:
        _DoesNotFit: A tensor is a LoRA factor, is unknown to the model, has the wrong shape,
            contradicts a saved tensor, or may have the adapter merged in.
    """
    architecture, original = architecture_of(base), runtime_tensors(base)
    tensors = keys.strip_wrappers(found.weights.tensors, found.label)
    if keys.has_lora(tensors):
        raise _DoesNotFit("holds other LoRA tensors than the adapter's own")
    saved = {keys.plain_name(key): tensor for key, tensor in adapter.saved().items()}
    adapted = {f"{module}.weight" for module in adapter.adapted()}
    changed = {}
    for key, tensor in tensors.items():
        name = runtime_name(architecture, keys.plain_name(key.removeprefix(keys.PEFT_PREFIX)))
        if name is None or name not in original:
            raise _DoesNotFit(f"holds {key}, for which {architecture.name} has no place")
        if tensor.shape != saved.get(name, original[name]).shape:
            raise _DoesNotFit(f"holds {key} in another shape than the model's")
        if same_values(tensor, saved.get(name, original[name])) or ".original_module." in key:
            continue
        if name in saved:
            raise _DoesNotFit(f"holds another {name} than the adapter or an earlier file")
        if name in adapted and ".base_layer." not in key:
            raise _DoesNotFit(f"holds its own {name}, which may have the adapter merged in")
        changed[name] = tensor
    return changed


def _is_same_up_to_rounding(first: Tensor, second: Tensor) -> bool:
    """Tells whether two tensors are equal once both are cast to the narrower of their dtypes."""
    narrow = min(first.dtype, second.dtype, key=lambda dtype: DTYPES[dtype].size)
    return same_values(cast(first, narrow), cast(second, narrow))
