"""Takes one set of weights from a checkpoint that holds several."""

import contextlib
import functools
from collections.abc import Mapping
from dataclasses import replace

from weightship.checkpoints.checkpoint import Checkpoint, open_checkpoint
from weightship.checkpoints.formats.weights import Hints
from weightship.checkpoints.keys import strip_wrappers, under
from weightship.errors import InputError, listed
from weightship.tensors.lazy import Tensor


def open_selected(reference: str, hints: Hints) -> Checkpoint:
    """`hints.state_key` names an entry of the file, a prefix of the tensors' names, or both."""
    key = hints.state_key
    try:
        checkpoint = open_checkpoint(reference, hints)
    except InputError:
        if key is not None:
            entry = replace(hints, state_key=key.rpartition(".")[0] or None)
            with contextlib.suppress(InputError):
                return _under_key(open_checkpoint(reference, entry), key)
        raise
    return (
        checkpoint
        if key in (None, checkpoint.weights.state_key)
        else _under_key(checkpoint, str(key))
    )


def open_beside_base(reference: str, state_key: str | None, base: str | None) -> Checkpoint:
    """Under the names that it stores. `base` lends its own to a format that stores none."""
    names = functools.cache(lambda: open_checkpoint(base).weights.tensors if base else ())
    return open_selected(reference, Hints(state_key, names))


def unwrapped(checkpoint: Checkpoint) -> Checkpoint:
    return _holding(checkpoint, strip_wrappers(checkpoint.weights.tensors, checkpoint.label))


def _under_key(checkpoint: Checkpoint, key: str) -> Checkpoint:
    tensors = unwrapped(checkpoint).weights.tensors
    chosen = under(f"{key}.".removeprefix(f"{checkpoint.weights.state_key}."), tensors)
    if not chosen:
        starts = sorted({name.partition(".")[0] for name in tensors})
        raise InputError(
            f"{checkpoint.label} has no weights under state_key {key!r}. "
            f"Its names start with:{listed(starts)}"
        )
    return replace(_holding(checkpoint, chosen), origin=replace(checkpoint.origin, state_key=key))


def _holding(checkpoint: Checkpoint, tensors: Mapping[str, Tensor]) -> Checkpoint:
    return replace(checkpoint, weights=replace(checkpoint.weights, tensors=tensors))
