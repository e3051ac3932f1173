"""Exports that were never run, which hold a release until a later run has checked them.

A release never changes, so a later run's results lie beside it, with its scores.
"""

from collections.abc import Sequence
from pathlib import Path

from weightship.release.manifest import Check, Manifest, Need, Record
from weightship.release.scores import ScoreFolder
from weightship.storage.text import digest_of
from weightship.weights.companions import CARD

_LATER_CHECKS = "checks"
_APPLE_RUNTIME = "coreml-apple-runtime"
# Version 0.2.0 recorded no needs. These are its checks that run an export, by that export's file.
_OLD_CHECKS = {
    "fp8 in transformers": "fp8/config.json",
    "int8 in transformers": "int8/config.json",
    "mlx in mlx-lm": "mlx/config.json",
    "Ollama Modelfile": "gguf/Modelfile",
}


class LaterChecks(Record):
    """What a later run found. `files` is a digest of the files that it checked."""

    files: str
    checks: tuple[Check, ...]


def unproven_checks(manifest: Manifest) -> tuple[Check, ...]:
    """Returns the checks that would have run an export, had the machine been able to."""
    unrun = [check for check in manifest.checks if check.status == "not run"]
    ran_on_a_mac = any((c.name, c.status) == (_APPLE_RUNTIME, "passed") for c in manifest.checks)
    return tuple(
        check
        for check in unrun
        if check.needs
        or _OLD_CHECKS.get(check.name) in manifest.files
        or (check.name == "coreml-values" and not ran_on_a_mac)
    )


def needs_of(check: Check) -> Need:
    """Returns what an unproven check needs, as far as its record says."""
    return check.needs or Need(runtime="Core ML" if check.name == "coreml-values" else None)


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


def record_later_checks(place: Path | str, published: Manifest, rebuilt: Manifest) -> bool:
    """Lets a rebuilt release's checks count for the published one, if their files are equal."""
    if _files_digest(rebuilt) != _files_digest(published):
        return False
    later = LaterChecks(files=_files_digest(published), checks=rebuilt.checks)
    ScoreFolder(place, published.id).write(_LATER_CHECKS, later)
    return True


def _files_digest(manifest: Manifest) -> str:
    """Leaves out the model cards, which hold the release's name and the results of its checks."""
    files = manifest.files.items()
    return digest_of({name: file.sha256 for name, file in files if Path(name).name != CARD})
