"""Tells second copies of a checkpoint's weights from other weights in its folder."""

from collections.abc import Mapping
from dataclasses import replace

from weightship.checkpoints import keys
from weightship.checkpoints.checkpoint import Checkpoint
from weightship.checkpoints.files.ignored import COPY
from weightship.checkpoints.files.inventory import NOT_LOADED, unplaced_error
from weightship.checkpoints.inputs import Inputs
from weightship.tensors.compare import differing_samples, same_samples
from weightship.tensors.lazy import Tensor

_BUFFERS = ("attn.bias", "attention.bias", "masked_bias", "position_ids", "inv_freq", "mask")


def without_copies(inputs: Inputs) -> Inputs:
    """Leaves the copies behind. Other loose weights beside the base have no way into the model."""
    checkpoint, base = (
        found and _without_copies(found) for found in (inputs.checkpoint, inputs.base)
    )
    if base and base.loose:
        raise unplaced_error(base, dict.fromkeys(base.loose, NOT_LOADED))
    adapters = tuple(map(_without_copies, inputs.adapters))
    return inputs.replace(checkpoint=checkpoint, base=base, adapters=adapters)


def _without_copies(checkpoint: Checkpoint) -> Checkpoint:
    own = _by_plain_name(checkpoint) if checkpoint.loose else {}
    copies = {
        p: COPY for p, found in checkpoint.loose.items() if _repeats(_by_plain_name(found), own)
    }
    loose = {path: found for path, found in checkpoint.loose.items() if path not in copies}
    return replace(checkpoint, loose=loose, left={**checkpoint.left, **copies})


def _repeats(tensors: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> bool:
    """A `.bin` also stores tied tensors twice, and buffers, where safetensors leave them out."""
    shared = [tensors[name] for name in tensors if name in own]
    return (
        bool(shared)
        and not any(differing_samples(tensors, own))
        and all(
            name in own
            or name.endswith(_BUFFERS)
            or any(same_samples(tensor, twin) for twin in shared)
            for name, tensor in tensors.items()
        )
    )


def _by_plain_name(checkpoint: Checkpoint) -> dict[str, Tensor]:
    tensors = keys.strip_wrappers(checkpoint.weights.tensors, checkpoint.label)
    return {
        keys.plain_name(n): t for n, t in keys.as_saved_by_peft(tensors, checkpoint.label).items()
    }
