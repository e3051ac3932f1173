"""Exports that were never run, which hold a release until a later run has checked them.

A release never changes, so a later run's results lie beside it, with its scores.
"""

from collections.abc import Sequence
from pathlib import Path

from weightship.checkpoints.files.known_names import CARD
from weightship.release.manifest import Check, Manifest, Record
from weightship.release.scores import ScoreFolder
from weightship.storage.text import digest_of

_LATER_CHECKS = "checks"


class LaterChecks(Record):
    """What a later run found. `files` is a digest of the files that it checked."""

    files: str
    checks: tuple[Check, ...]


def unproven_checks(manifest: Manifest) -> tuple[Check, ...]:
    """Returns the checks that would have run an export, had the machine been able to."""
    return tuple(check for check in manifest.checks if check.needs)


def why_unproven(checks: Sequence[Check]) -> str:
    """Says, as a clause, which export was never run and why."""
    return f"its check `{checks[0].name}` was not run ({checks[0].detail.rstrip('.')})"


def hold_sentence(manifest: Manifest) -> str:
    """Says why an unproven release is held, and until when. Returns "" for any other."""
    if not (checks := unproven_checks(manifest)):
        return ""
    return f"It is held, as {why_unproven(checks)}. The next run that can will check it."


def with_later_checks(place: Path | str, manifest: Manifest) -> Manifest:
    """Replaces the checks of an unproven release by a later run's, where there was one."""
    if not unproven_checks(manifest):
        return manifest
    later = ScoreFolder(place, manifest.id).read(_LATER_CHECKS, LaterChecks)
    if later is None or later.files != _files_digest(manifest):
        return manifest
    results = {check.name: check for check in later.checks}
    checks = (
        results.get(check.name, check) if check.status == "not run" else check
        for check in manifest.checks
    )
    return manifest.model_copy(update={"checks": tuple(checks)})


def has_same_files(published: Manifest, rebuilt: Manifest) -> bool:
    """Tells whether a rebuilt release's checks can count for the published one."""
    return _files_digest(rebuilt) == _files_digest(published)


def record_later_checks(place: Path | str, rebuilt: Manifest) -> None:
    """Stores a rebuilt release's checks beside the published one, which has the same files."""
    later = LaterChecks(files=_files_digest(rebuilt), checks=rebuilt.checks)
    ScoreFolder(place, rebuilt.id).write(_LATER_CHECKS, later)


def _files_digest(manifest: Manifest) -> str:
    """Leaves out the model cards, which hold the release's name and the results of its checks."""
    files = manifest.files.items()
    return digest_of({name: file.sha256 for name, file in files if Path(name).name != CARD})
