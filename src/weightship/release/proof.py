"""How far a release has been proven, and the hold on a release whose exports were never run.

A model is proven against the trainer's memory (by a witness), against its checkpoint, or not at
all. An export that the machine could not run leaves the release unproven, and it is held until a
later run has checked that export. A release never changes, so the later run's results are stored
beside it, with its scores.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path

from weightship.checkpoints.files.known_names import CARD
from weightship.release.manifest import Check, Manifest, Record
from weightship.release.scores import ScoreFolder
from weightship.storage.text import digest_of

_LATER_CHECKS = "checks"


def describe_proof(manifest: Manifest) -> str:
    """Returns a sentence that says what the release's model was proven against.

    Returns "" for a release with no model.
    """
    if manifest.model is None:
        return ""
    if proof := witness_proof(manifest.checks):
        return f"Proven by its witness: {proof}."
    if "behaviour" in manifest.assurances:
        is_stock = any((c.kind, c.status) == ("reference load", "passed") for c in manifest.checks)
        reader = "transformers and PEFT read" if is_stock else "weightship reads"
        return (
            f"Proven against its checkpoint as {reader} it; no witness ties that to the model "
            "that was trained."
        )
    return "Its behaviour was not proven."


def witness_proof(checks: Iterable[Check]) -> str | None:
    """Returns what the witness proved, as a clause, or None if no witness proved anything."""
    return next((check.claim for check in checks if check.claim), None)


def unproven_checks(manifest: Manifest) -> tuple[Check, ...]:
    """Returns the checks that would have run an export, had the machine been able to."""
    return tuple(check for check in manifest.checks if check.needs)


def why_unproven(checks: Sequence[Check]) -> str:
    """Returns a clause that names the first of these unproven checks, and why it was not run."""
    return f"its check `{checks[0].name}` was not run ({checks[0].detail.rstrip('.')})"


def describe_hold(manifest: Manifest) -> str:
    """Returns sentences on why an unproven release is held and until when, or "" for any other."""
    if not (checks := unproven_checks(manifest)):
        return ""
    return f"It is held, as {why_unproven(checks)}. The next run that can will check it."


class LaterChecks(Record):
    """The checks of a later run that rebuilt an unproven release, as stored beside that release.

    Attributes:
        files: A digest of the files that the later run checked.
    """

    files: str
    checks: tuple[Check, ...]


def with_later_checks(location: Path | str, manifest: Manifest) -> Manifest:
    """Returns the manifest of an unproven release with a later run's results for skipped checks.

    The manifest comes back unchanged if the release is not unproven, or if no later run has checked
    the very same files.
    """
    if not unproven_checks(manifest):
        return manifest
    later = ScoreFolder(location, manifest.id).read(_LATER_CHECKS, LaterChecks)
    if later is None or later.files != _files_digest(manifest):
        return manifest
    results = {check.name: check for check in later.checks}
    checks = (
        results.get(check.name, check) if check.status == "not run" else check
        for check in manifest.checks
    )
    return manifest.model_copy(update={"checks": tuple(checks)})


def record_later_checks(location: Path | str, rebuilt: Manifest) -> None:
    """Stores a rebuilt release's checks beside the published one, which has the same files."""
    later = LaterChecks(files=_files_digest(rebuilt), checks=rebuilt.checks)
    ScoreFolder(location, rebuilt.id).write(_LATER_CHECKS, later)


def has_same_files(published: Manifest, rebuilt: Manifest) -> bool:
    """Tells whether a rebuilt release has the published one's files, so that its checks count."""
    return _files_digest(rebuilt) == _files_digest(published)


def _files_digest(manifest: Manifest) -> str:
    """Returns one digest of the release's files, leaving out its model cards.

    A card holds the release's name and the results of its checks, so it may differ in a rebuild.
    """
    files = manifest.files.items()
    return digest_of({name: file.sha256 for name, file in files if Path(name).name != CARD})
