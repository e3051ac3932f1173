"""Decides which witness a run uses: the one beside the checkpoint, one that is named, or none.

The parser, `witness`, needs numpy, so this module imports it only when there is a witness to read.
"""

from weightship.checkpoints.checkpoint import Checkpoint
from weightship.checkpoints.files.inventory import matches_any
from weightship.checkpoints.inputs import Inputs
from weightship.checkpoints.training.steps import open_step_folder, series_of
from weightship.client.witness.file import WITNESS
from weightship.errors import InputError
from weightship.recipe.settings import Files, Loading, Recipe, Verify
from weightship.storage.files import File
from weightship.storage.locate import locate


def open_witness_beside(checkpoint: Checkpoint, files: Files) -> File | None:
    """Opens the witness in a checkpoint's folder, or else in that of its training step.

    The latter is an enclosing folder such as `checkpoint-500`. Returns None if there is no witness,
    or if `files.ignore` names the one in the checkpoint's folder.
    """
    folder = checkpoint.location.folder
    if WITNESS in folder.files:
        return None if matches_any(WITNESS, files.ignore) else folder.open(WITNESS)
    step = open_step_folder(folder)
    return step.open(WITNESS) if step and WITNESS in step.files else None


def will_be_checked(beside: File, checkpoint: Checkpoint, recipe: Loading) -> bool:
    """Tells whether the run will check the release against `beside`, the checkpoint's own witness.

    That needs `verify.behaviour`, and a `verify.witness` that selects this file or a copy of it.
    Always False if `recipe` is not a whole `Recipe`, since someone who calls the tasks one by one
    may leave the check out.
    """
    if not isinstance(recipe, Recipe) or not recipe.verify.behaviour:
        return False
    chosen = _choose(beside, checkpoint, recipe.verify)
    return chosen is beside or (chosen is not None and chosen.sha256() == beside.sha256())


def choose_witness(inputs: Inputs, verify: Verify) -> File | None:
    """Returns the witness file that `verify.witness` selects, or None if the run uses no witness.

    Raises InputError if the witness is damaged, or is required and missing.
    """
    assert inputs.checkpoint is not None
    if file := _choose(inputs.witness, inputs.checkpoint, verify):
        return file
    if verify.needs_witness:
        raise InputError(
            f"verify.witness is required, but {inputs.checkpoint.label} has no {WITNESS} of its "
            "own.\nRecord one in training, with WitnessCallback or record_witness, or set "
            "verify.witness: auto."
        )
    return None


def witness_checks(witness: File | None, *, is_proven: bool) -> tuple[str, ...]:
    """Returns the entries that say how the witness was used, for the checks that a release lists.

    They are "witness DIGEST" if there is a `witness`, with 12 hex digits of its SHA-256, and also
    "witness" if it proved the release (`is_proven`). They go into `assurances` in release.json.
    """
    tried = (f"witness {witness.sha256()[:12]}",) if witness else ()
    return (*tried, "witness") if is_proven else tried


def _choose(beside: File | None, checkpoint: Checkpoint, verify: Verify) -> File | None:
    """Returns the witness that `verify.witness` names, or else `beside`, the checkpoint's own.

    Returns None if the setting is "off". With "auto" or "required", it also does if `beside` is
    None or was recorded for a later checkpoint in the same folder. The witness is parsed here, so a
    damaged one raises InputError.
    """
    # verify.behaviour is not consulted: without that check, a witness still tells what was trained.
    if verify.witness == "off":
        return None
    is_named = verify.witness not in ("auto", "required")
    file = _open_named_witness(verify.witness) if is_named else beside
    if file is None:
        return None
    from weightship.checkpoints.witness import read_witness

    saved = list(read_witness(file).saved)
    return file if is_named or not _is_witness_of_later_save(checkpoint, saved) else None


def _open_named_witness(reference: str) -> File:
    """Opens the witness at a path or URL, which names the file itself or its folder."""
    location = locate(reference)
    return location.open() if location.file else location.folder.open(WITNESS)


def _is_witness_of_later_save(checkpoint: Checkpoint, saved: list[str]) -> bool:
    """Tells whether the witness in a checkpoint's folder was recorded for a later checkpoint.

    Single-file checkpoints such as `model_40.pt` share a folder, whose one witness belongs to the
    last of them. `saved` lists the weight files that the witness saw there, oldest first. It is
    True if the checkpoint's file is followed there by one of its series, such as `model_50.pt`.
    """
    name = checkpoint.location.file
    later = saved[saved.index(name) + 1 :] if name in saved else []
    return any(series_of(other) == series_of(name or "") for other in later)
