"""Which witness a checkpoint has, and which one a recipe asks for."""

from weightship.checkpoints.checkpoint import Checkpoint
from weightship.checkpoints.files.ignored import IGNORED
from weightship.checkpoints.files.rotation import numbered_folder
from weightship.checkpoints.inputs import Inputs
from weightship.checkpoints.training.run import kind_of
from weightship.client.witness.file import WITNESS
from weightship.errors import InputError
from weightship.recipe.model import Verify
from weightship.storage.files import File
from weightship.storage.locate import locate


def witness_beside(checkpoint: Checkpoint) -> File | None:
    """In its folder, or in the `checkpoint-N` around that, as for a named adapter."""
    folder = checkpoint.location.folder
    if checkpoint.left.get(WITNESS) == IGNORED:
        return None
    holder = folder if WITNESS in folder.files else numbered_folder(folder)
    return holder.open(WITNESS) if holder and WITNESS in holder.files else None


def chosen_witness(inputs: Inputs, verify: Verify) -> File | None:
    """Refuses one that is damaged, and the lack of one that is required."""
    assert inputs.checkpoint is not None
    if verify.witness == "off":  # With no behaviour check, it still tells what was trained.
        return None
    is_named = verify.witness not in ("auto", "required")
    file = _named(verify.witness) if is_named else inputs.witness
    if file is not None:
        from weightship.checkpoints.witness import read_witness

        saved = list(read_witness(file).saved)
        if is_named or not _is_saved_over(inputs.checkpoint, saved):
            return file
    if verify.needs_witness:
        raise InputError(
            f"verify.witness is required, but {inputs.checkpoint.label} has no {WITNESS} of its "
            "own.\nRecord one in training, with WitnessCallback or record_witness, or set "
            "verify.witness: auto."
        )
    return None


def witness_checks(witness: File | None, *, is_proven: bool) -> tuple[str, ...]:
    """For `Manifest.assurances`: which witness was tried, and whether it proved the release."""
    tried = (f"witness {witness.sha256()[:12]}",) if witness else ()
    return (*tried, "witness") if is_proven else tried


def _named(reference: str) -> File:
    location = locate(reference)
    return location.open() if location.file else location.folder.open(WITNESS)


def _is_saved_over(checkpoint: Checkpoint, saved: list[str]) -> bool:
    """Checkpoints that are one file each share a folder, whose witness is that of the last."""
    name = checkpoint.location.file
    later = saved[saved.index(name) + 1 :] if name in saved else []
    return any(kind_of(other) == kind_of(name or "") for other in later)
