"""Opens the checkpoints to look at. Unlike a release, this takes them with their faults."""

from collections.abc import Mapping
from dataclasses import replace

from weightship.checkpoints.checkpoint import Checkpoint, open_checkpoint
from weightship.checkpoints.keys import strip_wrappers, under
from weightship.errors import InputError, listed
from weightship.formats import hct
from weightship.formats.hct.names import UNNAMED
from weightship.formats.weights import Hints
from weightship.tensors.lazy import Tensor


def open_one(reference: str, state_key: str | None, base: str | None) -> Checkpoint:
    """Under the names that it stores. `base` lends its own to a format that stores none."""
    hints = Hints(state_key, lambda: open_checkpoint(base).weights.tensors if base else ())
    return _open(reference, hints)


def open_pair(
    a: str, b: str, state_key_a: str | None, state_key_b: str | None
) -> tuple[Checkpoint, Checkpoint]:
    """Without the prefixes of DDP, FSDP and torch.compile. Each lends its names to the other."""
    first = _unwrapped(_open(a, Hints(state_key_a)))
    second = _unwrapped(_open(b, Hints(state_key_b, lambda: first.weights.tensors)))
    if first.weights.format == hct.FORMAT:
        return _unwrapped(_open(a, Hints(state_key_a, lambda: second.weights.tensors))), second
    return first, second


def faults_of(checkpoint: Checkpoint) -> list[str]:
    """An HCT file without a name stops a release, but is no damage."""
    return [fault for fault in checkpoint.weights.faults if not fault.endswith(UNNAMED)]


def _open(reference: str, hints: Hints) -> Checkpoint:
    """A state key that is no entry of the file picks the names that start with it."""
    checkpoint = open_checkpoint(reference, hints)
    key, tensors = hints.state_key, checkpoint.weights.tensors
    if key is None or key == checkpoint.weights.state_key:
        return checkpoint
    if not (chosen := under(f"{key}.", tensors)):
        starts = sorted({name.partition(".")[0] for name in tensors})
        raise InputError(f"No name in {reference} starts with {key!r}. Try:{listed(starts)}")
    return _holding(checkpoint, chosen)


def _unwrapped(checkpoint: Checkpoint) -> Checkpoint:
    return _holding(checkpoint, strip_wrappers(checkpoint.weights.tensors, checkpoint.label))


def _holding(checkpoint: Checkpoint, tensors: Mapping[str, Tensor]) -> Checkpoint:
    return replace(checkpoint, weights=replace(checkpoint.weights, tensors=tensors))
