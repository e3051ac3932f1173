"""Opens the checkpoints to look at. Unlike a release, this takes them with their faults."""

from weightship.checkpoints.checkpoint import Checkpoint
from weightship.checkpoints.formats import hct
from weightship.checkpoints.formats.weights import Hints
from weightship.checkpoints.selection import open_selected, unwrapped


def open_pair(
    a: str, b: str, state_key_a: str | None, state_key_b: str | None
) -> tuple[Checkpoint, Checkpoint]:
    """Without the prefixes of DDP, FSDP and torch.compile. Each lends its names to the other."""
    first = unwrapped(open_selected(a, Hints(state_key_a)))
    second = unwrapped(open_selected(b, Hints(state_key_b, lambda: first.weights.tensors)))
    if first.weights.format == hct.FORMAT:
        return unwrapped(
            open_selected(a, Hints(state_key_a, lambda: second.weights.tensors))
        ), second
    return first, second


def faults_of(checkpoint: Checkpoint) -> list[str]:
    """Lists what is damaged. An HCT file without a name stops a release, but is no damage."""
    weights = checkpoint.weights
    return [fault for fault in weights.faults if fault not in weights.naming_faults]
