"""Resizes the per-token tensors that training resized, and that an adapter does not hold.

PEFT saves resized embeddings by itself only for a model of text alone, and never Gemma's second
table of tokens. Rows that were cut off are simply cut off again. New rows are lost, unless they are
trainable tokens, so the recipe must say that they were the usual mean.
"""

from collections.abc import Sequence

from weightship.changes import Change, action
from weightship.errors import InputError, listed
from weightship.model.architecture import architecture_of
from weightship.model.lora.adapter import Adapter
from weightship.model.lora.edits import Layers
from weightship.model.lora.variants.trainable_tokens import trained_ids
from weightship.model.model import Model
from weightship.model.runtime_tensors import runtime_tensors, with_runtime_tensors
from weightship.model.vocab_size import vocab_size, vocabulary_axes, with_vocab_size
from weightship.tensors.arithmetic import MeanRows
from weightship.tensors.lazy import Tensor
from weightship.tensors.views import rows_of, stacked, transposed


def with_unsaved_rows(
    fitted: Model, adapters: Sequence[Adapter], old: int, *, may_fill: bool
) -> tuple[Model, list[Change]]:
    """Gives every per-token tensor as many rows as the adapters were trained with.

    Args:
        fitted: The base, with the resized tensors that the adapters do hold.
        old: The size of the base's own vocabulary.
        may_fill: Whether a new row that no adapter has may be the mean of the base's.

    Raises:
        InputError: There are such rows, and `may_fill` is false.
    """
    size, trained = vocab_size(fitted) or 0, _trained(fitted, adapters)
    while any(size in ids for ids in trained.values()):
        size += 1
    if size == old or not adapters:
        return fitted, []
    model = with_vocab_size(fitted, size)
    runtime, axes = runtime_tensors(model), vocabulary_axes(model)
    stale = {name: runtime[name] for name in axes if name in runtime}
    stale = {name: tensor for name, tensor in stale.items() if tensor.shape[axes[name]] == old}
    lost = sorted(name for name in stale if set(range(old, size)) - trained.get(name, set()))
    if lost and not may_fill:
        raise InputError(
            f"Training grew the vocabulary from {old:,} to {size:,} rows, but "
            f"{adapters[0].label} lacks the new rows of:{listed(lost)}\n"
            "By default, resize_token_embeddings makes each the mean of the old rows, but for a "
            "trace of noise. If it did, set fill_missing_from_base: true, and for any witness "
            "verify.witness: off. Otherwise train again, with these layers in modules_to_save."
        )
    # Tied tensors are one object, and must stay so.
    by_id = {id(tensor): _resized(tensor, axes[name], size) for name, tensor in stale.items()}
    model = with_runtime_tensors(model, {name: by_id[id(each)] for name, each in stale.items()})
    rests = (f"the new rows of `{name}` with the mean of the base's." for name in lost)
    return model, [action("Filled", "fill", rest) for rest in rests]


def _trained(model: Model, adapters: Sequence[Adapter]) -> dict[str, set[int]]:
    """Returns the ids of the trainable tokens, by the name of each tensor that gets their rows."""
    architecture, found = architecture_of(model), dict[str, set[int]]()
    for adapter in adapters:
        for _, target, ids in trained_ids(adapter, Layers(architecture, model.tensors)):
            for name in next((group for group in architecture.ties if target in group), [target]):
                found.setdefault(name, set()).update(i for i in ids if type(i) is int)
    return found


def _resized(tensor: Tensor, axis: int, size: int) -> Tensor:
    """Returns a lazy tensor with `size` entries along `axis`: its first, and then their mean."""
    if axis:
        return transposed(_resized(transposed(tensor), 0, size))
    length, *rest = tensor.shape
    if size < length:
        return rows_of(tensor, 0, size)
    return stacked([tensor, MeanRows((size - length, *rest), tensor.dtype, tensor)], tensor.dtype)
