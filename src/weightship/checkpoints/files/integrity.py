"""Refuses a checkpoint that was not written whole.

`check_whole` looks at what opening a checkpoint shows. The rest takes every byte, so the writers
gather it as they read, and `check_read_whole` judges it.
"""

import fnmatch
import glob
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping

from weightship.checkpoints.checkpoint import Checkpoint
from weightship.checkpoints.files.mixed_saves import files_of_a_later_save
from weightship.checkpoints.files.rotation import loss_in
from weightship.checkpoints.files.truncation import stalled_hole, stalled_tail
from weightship.checkpoints.formats import hct
from weightship.checkpoints.training.steps import numbered_folder
from weightship.errors import InputError, listed
from weightship.recipe.model import Files
from weightship.storage.files import File
from weightship.tensors.checksums import failing
from weightship.tensors.digests import Evidence, Place, place_of
from weightship.tensors.dtypes import PLAIN_FLOATS
from weightship.tensors.lazy import stored_parts


class HalfWritten(InputError):
    """An input that looks half-written. The message has the line that vouches for it."""


def check_whole(checkpoint: Checkpoint, files: Files) -> None:
    weights = checkpoint.weights
    if weights.faults:
        raise InputError(f"{checkpoint.label} is incomplete:{listed(weights.faults)}")
    empty = [n for n, t in weights.tensors.items() if t.shape == (0,) and t.dtype in PLAIN_FLOATS]
    if empty or not weights.tensors:
        raise InputError(
            f"{checkpoint.label} has {'empty' if empty else 'no'} tensors, as happens when ZeRO-3 "
            f"parameters are not gathered before saving.{listed(empty)}\nName DeepSpeed's "
            "global_stepN folder, or save with stage3_gather_16bit_weights_on_model_save."
        )
    check_not_half_written(checkpoint, files)


def check_not_half_written(checkpoint: Checkpoint, files: Files) -> None:
    """Reads no weights but the last few bytes of each file, unless those are zeros."""
    in_doubt = _in_doubt(checkpoint, files)
    if len(in_doubt) == len(checkpoint.weights.files):
        _check_nothing_is_lost(checkpoint)
        _check_one_save(checkpoint)
    if checkpoint.weights.format != hct.FORMAT:
        for file in in_doubt:
            if zeros := stalled_tail(file, checkpoint.weights.tensors):
                raise _stalled(file, zeros)


def check_read_whole(
    checkpoints: Iterable[Checkpoint], files: Files, evidence: Mapping[Place, Evidence]
) -> None:
    """Judges what the writers saw in the tensors that they read."""
    crcs = {place: seen.crc for place, seen in evidence.items() if seen.crc is not None}
    zeros = defaultdict(list)
    for (label, _, _), seen in evidence.items():
        if seen.zeros_at is not None:
            zeros[label].append(seen.zeros_at)
    for checkpoint in (each for own in checkpoints for each in (own, *own.loose.values())):
        if checkpoint.weights.format == hct.FORMAT:
            continue
        tensors = checkpoint.weights.tensors
        in_doubt = {file.label: file for file in _in_doubt(checkpoint, files)}
        parts = stored_parts(*tensors.values()) if crcs else []
        read = [part for part in parts if place_of(part) in crcs and part.file.label in in_doubt]
        for part in failing(read, crcs):
            raise HalfWritten(
                f"{part.file.label} is damaged: the values of a tensor fail the archive's "
                "checksum (CRC-32).\nCopy it again, or use another checkpoint. "
                + _way_through("If it was changed in place on purpose", part.file.label, 2)
            )
        for label, file in in_doubt.items():
            if label in zeros and (hole := stalled_hole(file, zeros[label], tensors)):
                raise _stalled(file, hole)


def _check_nothing_is_lost(checkpoint: Checkpoint) -> None:
    folder = numbered_folder(checkpoint.location.folder)
    if folder and (loss := loss_in(folder)):
        raise HalfWritten(
            f"{folder.label} is half removed or half written: it {loss}.\n"
            "Use another checkpoint, or put back what it lacks. "
            + _way_through("If it is meant to be so", folder.label, 1)
        )


def _check_one_save(checkpoint: Checkpoint) -> None:
    if new := files_of_a_later_save(checkpoint):
        names = new[0].name + (f" and {len(new) - 1} more" if len(new) > 1 else "")
        raise HalfWritten(
            f"{checkpoint.label} mixes the shards of two saves: one that never finished wrote "
            f"{names} after the index and the other shards.\nSave again, into an empty folder. "
            + _way_through("If it is a copy of one save, or was edited", checkpoint.label, 1)
        )


def _stalled(file: File, zeros: str) -> HalfWritten:
    return HalfWritten(
        f"{file.label} {zeros}, as a stalled download or copy leaves it.\nFetch it again. "
        + _way_through("If those zeros are the model's own", file.label, 2)
    )


def _way_through(condition: str, label: str, depth: int) -> str:
    name = json.dumps(glob.escape("/".join(label.split("/")[-depth:])), ensure_ascii=False)
    return f"{condition}, add to the recipe:\n  files: {{known_whole: [{name}]}}"


def _in_doubt(checkpoint: Checkpoint, files: Files) -> list[File]:
    """The weight files that the recipe vouches for neither by name nor by their folder's."""

    def is_named(label: str) -> bool:
        ends = (pattern.removeprefix("./").strip("/") for pattern in files.known_whole)
        return any(fnmatch.fnmatchcase(f"/{label}", f"*/{end}") for end in ends)

    numbered = numbered_folder(checkpoint.location.folder) if files.known_whole else None
    if is_named(checkpoint.label) or (numbered and is_named(numbered.label)):
        return []
    return [file for file in checkpoint.weights.files if not is_named(file.label)]
