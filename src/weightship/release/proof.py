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
    """Says in a sentence how the model was proven: by a witness, by its checkpoint, or not at all.

    Returns "" for a release with no transformers model.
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
    """Returns the `claim` of the witness's check, which says in words what it proved, or None."""
    return next((check.claim for check in checks if check.claim), None)


def unproven_checks(manifest: Manifest) -> tuple[Check, ...]:
    """Returns the export checks that were skipped because the machine lacked memory or a runtime.

    A release that has any is held back from going live.
    """
    return tuple(check for check in manifest.checks if check.needs)


def why_unproven(checks: Sequence[Check]) -> str:
    """Returns "its check `NAME` was not run (REASON)" for the first of the skipped `checks`."""
    return f"its check `{checks[0].name}` was not run ({checks[0].detail.rstrip('.')})"


def describe_hold(manifest: Manifest) -> str:
    """Returns sentences saying that the release is held because an export's check was not run.

    They name the check, and say that a later run will make it. Returns "" if no such check was
    skipped.
    """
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
    """Returns `manifest` with its skipped checks replaced by the results of a later run.

    A run that rebuilds the release at `location` stores its check results beside that release. The
    manifest comes back unchanged if no export's check was skipped for lack of memory or a runtime,
    or if no later run has checked the very same files.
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
    """Stores a later run's checks beside the identical release that is published at `location`.

    `rebuilt` is that run's manifest. Its checks then stand in for those that the first run skipped.
    """
    later = LaterChecks(files=_files_digest(rebuilt), checks=rebuilt.checks)
    ScoreFolder(location, rebuilt.id).write(_LATER_CHECKS, later)


def has_same_files(published: Manifest, rebuilt: Manifest) -> bool:
    """Tells whether two manifests list the same files with the same SHA-256, model cards aside.

    If so, the checks of `rebuilt` hold for `published` too.
    """
    return _files_digest(rebuilt) == _files_digest(published)


def _files_digest(manifest: Manifest) -> str:
    """Returns one digest of the release's files, leaving out its model cards.

    A card holds the release's name and the results of its checks, so it may differ in a rebuild.
    """
    files = manifest.files.items()
    return digest_of({name: file.sha256 for name, file in files if Path(name).name != CARD})
